//! An operation as launches for a card, and what those become when its tensors lie elsewhere.

use crate::arch::{self, Launch, Planner};
use crate::cuda::{Device, ReadyLaunch};
use crate::ops::{Memory, Operation, key_of, lower};
use crate::types::{KEPT_ALIGNMENT, Key, Options, Result};

/// It shows in both halves of a word, and takes an address where no other is.
const PROBE: usize = (1 << 56) + 0x12_3457 * KEPT_ALIGNMENT;

#[derive(Clone)]
pub(crate) struct Call<L> {
    pub memory: Memory,
    pub launches: Vec<L>,
}

/// Where a call may hold an address.
#[derive(Clone, Copy, PartialEq)]
enum Place {
    View(usize),
    Parameter { launch: usize, word: usize },
    Map { launch: usize, map: usize, address: usize },
}

/// What lies at `place` moves as far as one of the key's addresses, or as far backwards, if it is a distance from that.
pub(crate) struct Relocation {
    place: Place,
    address: usize,
    is_backwards: bool,
}

impl Call<Launch> {
    /// `before_planning` may refuse a call that has valid arguments and something to do.
    pub fn of(
        operation: &dyn Operation,
        options: Options,
        planner: &Planner,
        before_planning: impl FnOnce() -> Result<()>,
    ) -> Result<Self> {
        let steps = lower(operation, options, Some(planner))?;
        let mut memory = Memory::of(operation, &steps)?;
        memory.check_addresses()?;
        planner.gpu.check_supported()?;
        if steps.list.is_empty() {
            return Ok(Self { memory, launches: Vec::new() });
        }
        before_planning()?;
        let launches = steps.list.iter().map(|step| arch::launch_of(step, planner)).collect::<Result<_>>()?;
        memory.claim_workspace(options.workspace, steps.scratch.bytes)?;
        Ok(Self { memory, launches })
    }

    pub fn ready(self, device: &Device) -> Result<Call<ReadyLaunch>> {
        let launches = self.launches.into_iter().map(|launch| device.ready(launch)).collect::<Result<_>>()?;
        Ok(Call { memory: self.memory, launches })
    }

    /// It lowers the operation again with each address moved in turn, and sees what follows. So no operation and no kernel
    /// has to list its own. `None` if anything changes in another way.
    pub fn relocations(
        &self,
        operation: &dyn Operation,
        options: Options,
        key: &Key,
        planner: &Planner,
    ) -> Option<Vec<Relocation>> {
        let (words, mut found) = (self.words(), Vec::new());
        for (address, &from) in key.addresses.iter().enumerate() {
            let (mut probe, mut options, to) = (operation.copied(), options, from.checked_add(PROBE)?);
            let shift = |each: &mut usize| *each = if *each == from { to } else { *each };
            probe.for_each_tensor(&mut |_, tensor, _| shift(&mut tensor.address));
            shift(&mut options.workspace.address);
            key_of(&*probe, &options).filter(|moved| moved.words == key.words && moved.addresses[address] == to)?;
            let moved = Self::of(&*probe, options, planner, || Ok(())).ok()?.words();
            (moved.len() == words.len()).then_some(())?;
            for (&(place, before), (_, after)) in words.iter().zip(moved).filter(|(ours, moved)| ours.1 != moved.1) {
                let is_backwards = before.wrapping_sub(after) == PROBE;
                (is_backwards || after.wrapping_sub(before) == PROBE).then_some(())?;
                found.push(Relocation { place, address, is_backwards });
            }
        }
        Some(found)
    }

    fn words(&self) -> Vec<(Place, usize)> {
        let views = self.memory.0.iter().enumerate().map(|(index, (view, _))| (Place::View(index), view.address));
        let mut words: Vec<_> = views.collect();
        for (launch, Launch { params, maps, .. }) in self.launches.iter().enumerate() {
            words.extend(params.iter().enumerate().map(|(word, &value)| (Place::Parameter { launch, word }, value)));
            let addresses = maps.iter().enumerate().filter_map(|(map, spec)| Some((map, spec.as_ref()?.view.address)));
            words.extend(addresses.map(|(map, address)| (Place::Map { launch, map, address }, address)));
        }
        words
    }
}

impl Call<ReadyLaunch> {
    /// For a key with the same words and other addresses. `None` if those break a rule.
    pub fn relocated(&self, relocations: &[Relocation], from: &[usize], to: &[usize], device: &Device) -> Option<Self> {
        let mut call = self.clone();
        for relocation in relocations.iter().filter(|each| from[each.address] != to[each.address]) {
            let distance = to[relocation.address].wrapping_sub(from[relocation.address]);
            let distance = if relocation.is_backwards { distance.wrapping_neg() } else { distance };
            let shift = |address: &mut usize| *address = address.wrapping_add(distance);
            match relocation.place {
                Place::View(index) => shift(&mut call.memory.0[index].0.address),
                Place::Parameter { launch, word } => shift(&mut call.launches[launch].params[word]),
                Place::Map { launch, map, address } => {
                    device.redirect_map(&mut call.launches[launch], map, address.wrapping_add(distance)).ok()?;
                }
            }
        }
        let is_addressable = call.memory.0.iter().all(|(view, _)| view.is_addressable());
        (is_addressable && call.memory.check_addresses().is_ok()).then_some(call)
    }
}
