/// Settings that travel with a call. The default of each is off.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Options<'a> {
    /// Launch so that the kernel's set-up overlaps the end of the one before it on the stream.
    pub dependent_launch: bool,
    /// A row's bits must not depend on M, on the other rows or on the SM budget.
    pub batch_invariant: bool,
    /// No kernel that may still be running writes B, so a dependent launch may start reading it early.
    pub constant_weights: bool,
    /// Do not ask the driver whose memory each pointer is. Allows peer and pinned memory.
    pub trust_pointers: bool,
    /// The most SMs to occupy; 0 for all.
    pub sm_budget: u32,
    /// A kernel to use in place of the planner's choice, as [`Explanation::kernel`](crate::Explanation) spells it.
    pub kernel: Option<&'a str>,
    /// For the calls whose [`Explanation`](crate::Explanation) asks for it.
    pub workspace: Workspace,
}

/// Scratch memory on the context's device. It needs no set-up.
#[derive(Clone, Copy, Debug, Default)]
pub struct Workspace {
    pub(crate) address: usize,
    pub(crate) bytes: u64,
}

impl Workspace {
    /// `start` must be aligned to 16 bytes.
    pub fn new<T>(start: *mut T, bytes: u64) -> Self {
        Self { address: start.expose_provenance(), bytes }
    }
}
