//! The caller's memory that a call reads or writes.

use super::declare::Role;
use super::steps::{Operation, Steps};
use crate::steps::overlap;
use crate::steps::view::View;
use crate::types::{Error, Result, Tensor, Workspace, invalid};

/// Each view, and whether it is written.
#[derive(Clone)]
pub(crate) struct Memory(pub Vec<(View, bool)>);

impl Memory {
    /// With the checks that need no addresses.
    pub fn of(operation: &dyn Operation, steps: &Steps) -> Result<Self> {
        let (mut views, mut checked) = (Vec::with_capacity(8), Ok(()));
        operation.copied().for_each_tensor(&mut |name, tensor, role| match view_of(name, tensor) {
            Ok(view) if role == Role::Either && operation.writes_either() => views.push((view, Role::Output)),
            Ok(view) => views.push((view, role)),
            Err(error) => checked = Err(error),
        });
        checked?;
        views.sort_by_key(|(_, role)| *role != Role::Output);
        let outputs = || views.iter().filter(|(_, role)| *role == Role::Output).map(|(view, _)| view);
        outputs().try_for_each(overlap::check_distinct_elements)?;
        let is_an_output =
            |view: &View, role| role == Role::MayBeOutput && outputs().any(|output| output.is_same_as(view));
        let touched = views
            .iter()
            .filter(|(view, role)| !steps.list.is_empty() && !view.is_empty() && !is_an_output(view, *role));
        Ok(Self(touched.map(|&(view, role)| (view, role == Role::Output)).collect()))
    }

    /// The checks that a query leaves out.
    pub fn check_addresses(&self) -> Result<()> {
        if let Some((view, _)) = self.0.iter().find(|(view, _)| view.address == 0) {
            return Err(invalid!("{} is a null pointer, but is not empty", view.name));
        }
        self.0.iter().filter(|(_, is_written)| *is_written).try_for_each(|(output, _)| self.check_apart_from(output))
    }

    /// Adds the part of the workspace that the call writes, if there is any.
    pub fn claim_workspace(&mut self, Workspace { address, bytes }: Workspace, needed: i64) -> Result<()> {
        if needed == 0 {
            return Ok(());
        }
        if address == 0 || bytes < needed as u64 {
            return Err(Error::of_workspace(if address == 0 { 0 } else { bytes }, needed as u64));
        }
        if address % 16 != 0 {
            return Err(invalid!("the workspace is at {address:#x}, but must be aligned to 16 bytes"));
        }
        let view = View::bytes("workspace", address, needed);
        self.check_apart_from(&view).map(|()| self.0.push((view, true)))
    }

    fn check_apart_from(&self, output: &View) -> Result<()> {
        self.0
            .iter()
            .filter(|(other, _)| !std::ptr::eq(other, output))
            .try_for_each(|(other, _)| overlap::check_apart(output, other))
    }
}

/// Of a tensor that lowering has accepted.
fn view_of(name: &'static str, tensor: &Tensor) -> Result<View> {
    let types = &[tensor.dtype];
    match tensor.shape() {
        [_] => View::vectors(name, tensor, types),
        // Its last axis is short and contiguous, and the bytes between the others count as its own.
        &[.., length] if tensor.rank > 3 => {
            let starts = View::heads(name, tensor, types)?;
            let span = starts.span();
            let bytes = if starts.is_empty() {
                0
            } else {
                (span.end - span.start) as i64 + length * i64::from(tensor.dtype.bits()) / 8 - tensor.dtype.bytes()
            };
            Ok(View::bytes(name, if tensor.address == 0 { 0 } else { span.start as usize }, bytes))
        }
        _ => View::codes(name, tensor, types),
    }
}
