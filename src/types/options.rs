/// Settings that travel with a call. The default of each is off.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Options<'a> {
    /// Launch so that the kernel's set-up overlaps the end of the one before it on the stream.
    pub dependent_launch: bool,
    /// A row's bits must not depend on M, on the other rows or on the SM budget.
    pub batch_invariant: bool,
    /// K is never split. That is one part of `batch_invariant`, and changes no other choice of kernel.
    pub unsplit_k: bool,
    /// No kernel that may still be running writes B, so a dependent launch may start reading it early.
    pub constant_weights: bool,
    /// Do not ask the driver whose memory each pointer is, or how far it reaches.
    pub trust_pointers: bool,
    /// The most SMs to occupy; 0 for all.
    pub sm_budget: u32,
    /// A kernel to use in place of the planner's choice, as [`Explanation::kernel`](crate::Explanation) spells it.
    pub kernel: Option<&'a str>,
    /// For the calls whose [`Explanation`](crate::Explanation) asks for it.
    pub workspace: Workspace,
    /// On a stream that has only some of the SMs, the largest cluster that they can hold.
    pub(crate) largest_cluster: Option<u32>,
}

impl Options<'_> {
    pub(crate) fn may_split_k(&self) -> bool {
        !self.unsplit_k && !self.batch_invariant
    }
}

/// Scratch memory on the context's device. It needs no set-up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Workspace {
    pub(crate) address: usize,
    pub(crate) bytes: u64,
}

impl Workspace {
    /// None yet, from a caller who would bring as much as helps.
    pub(crate) const ASKED: Self = Self { address: 0, bytes: u64::MAX };

    /// `start` must be aligned to 16 bytes.
    pub fn new<T>(start: *mut T, bytes: u64) -> Self {
        Self { address: start.expose_provenance(), bytes }
    }
}
