//! Runs and explains an operation's steps.

use std::sync::Arc;

use super::backend::{Backend, Card, Context, Remembered};
use super::call::Call;
use super::info::CPU_PATH;
use crate::arch::{self, Explanation};
use crate::cpu;
use crate::cuda::{self, ReadyLaunch, Stream};
use crate::ops::{Memory, Operation, key_of, lower};
use crate::types::{Key, Options, Result, Workspace, invalid, unsupported};

impl Context {
    /// # Safety
    /// As for [`gemm`](Self::gemm).
    pub(super) unsafe fn run(&self, operation: &dyn Operation, stream: Stream) -> Result<()> {
        // SAFETY: the caller's duty.
        unsafe { self.run_with(operation, *operation.options(), stream) }
    }

    /// The CPU context goes by the operation's own options.
    pub(crate) unsafe fn run_with(&self, operation: &dyn Operation, options: Options, stream: Stream) -> Result<()> {
        match &self.0 {
            // SAFETY: the caller's duty.
            Backend::Cuda(card) => unsafe { card.run(operation, options, stream) },
            // SAFETY: the caller's duty.
            Backend::Cpu { threads } => unsafe { run_on_cpu(operation, *threads) },
            Backend::Model(planner) => {
                Err(invalid!("the context is a model of the {}, which only answers queries", planner.gpu.name))
            }
        }
    }

    pub(super) fn explain(&self, operation: &dyn Operation) -> Result<Explanation> {
        self.explain_with(operation, *operation.options())
    }

    pub(crate) fn explain_with(&self, operation: &dyn Operation, options: Options) -> Result<Explanation> {
        let options = Options { workspace: Workspace::ASKED, ..options };
        let steps = lower(operation, options, self.planner())?;
        Memory::of(operation, &steps)?;
        let Some(planner) = self.planner() else {
            check_cpu_options(&options)?;
            return Ok(Explanation::new(CPU_PATH, CPU_PATH, "It runs on host memory, in threads.".to_owned()));
        };
        planner.gpu.check_supported()?;
        arch::explain(&steps.list, steps.main(), steps.scratch.bytes as u64, planner)
    }
}

impl Card {
    pub(super) unsafe fn run(&self, operation: &dyn Operation, options: Options, stream: Stream) -> Result<()> {
        let entered = self.device.enter(stream, &options);
        let options = entered.as_ref().map_or(options, |(_, options)| *options);
        let key = entered.as_ref().ok().and_then(|_| key_of(operation, &options));
        let known = key.as_ref().and_then(|key| self.recent.get(&key.words));
        if let Some((Remembered { call, addresses, relocations, .. }, key)) = known.as_deref().zip(key.as_ref()) {
            if *addresses == key.addresses {
                // SAFETY: the caller's duty.
                return unsafe { self.start(call, &options, stream) };
            }
            let relocate = |relocations| call.relocated(relocations, addresses, &key.addresses, &self.device);
            if let Some(call) = relocations.as_deref().and_then(relocate) {
                // SAFETY: the caller's duty.
                return unsafe { self.start(&call, &options, stream) };
            }
        }
        // The arguments are judged before the stream.
        let call = Call::of(operation, options, &self.planner, || entered.as_ref().map(drop).map_err(Clone::clone))?;
        let may_move = known.as_ref().is_some_and(|known| !known.is_immovable);
        let relocations =
            key.as_ref().filter(|_| may_move).and_then(|key| call.relocations(operation, options, key, &self.planner));
        let (call, is_immovable) = (call.ready(&self.device)?, known.is_some() && relocations.is_none());
        // SAFETY: the caller's duty.
        unsafe { self.start(&call, &options, stream)? };
        if let Some(Key { words, addresses }) = key {
            self.recent.insert(words, Arc::new(Remembered { call, addresses, relocations, is_immovable }));
        }
        Ok(())
    }

    /// It asks about the memory every time, since that may have changed hands.
    unsafe fn start(&self, call: &Call<ReadyLaunch>, options: &Options, stream: Stream) -> Result<()> {
        let mut doubted = call.memory.0.iter().filter(|_| !options.trust_pointers);
        doubted.try_for_each(|(view, is_written)| self.device.check_view(view, *is_written, stream))?;
        // SAFETY: the caller's duty.
        call.launches.iter().try_for_each(|launch| unsafe { self.device.start(launch, stream) })
    }
}

/// It finds its own workspace.
pub(super) unsafe fn run_on_cpu(operation: &dyn Operation, threads: usize) -> Result<()> {
    let in_workspace = |workspace| lower(operation, Options { workspace, ..*operation.options() }, None);
    let (mut steps, options) = (in_workspace(Workspace::default())?, operation.options());
    let memory = Memory::of(operation, &steps)?;
    memory.check_addresses()?;
    check_cpu_options(options)?;
    cuda::check_host_memory(memory.0.iter().map(|(view, _)| view).filter(|_| !options.trust_pointers))?;
    let (bytes, mut workspace) = (steps.scratch.bytes as usize, Vec::<u128>::new());
    if bytes > 0 && !steps.list.is_empty() {
        let no_room = |_| unsupported!("these arguments need {bytes} bytes of scratch memory, which the host lacks");
        workspace.try_reserve_exact(bytes.div_ceil(size_of::<u128>())).map_err(no_room)?;
        workspace.resize(workspace.capacity(), 0);
        steps = in_workspace(Workspace::new(workspace.as_mut_ptr(), bytes as u64))?;
    }
    // SAFETY: the caller's duty, and the workspace outlives the steps.
    steps.list.iter().try_for_each(|step| unsafe { cpu::run(step, threads) })
}

fn check_cpu_options(options: &Options) -> Result<()> {
    match options.kernel {
        None | Some(CPU_PATH) => Ok(()),
        Some(kernel) => Err(unsupported!("the kernel {kernel:?} is forced, but the context is for the CPU")),
    }
}
