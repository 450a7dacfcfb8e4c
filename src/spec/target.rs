//! The binaries that the library holds of each kernel.

/// The instructions that a kernel uses, and so the targets that it is compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(not(feature = "kernels"), allow(dead_code, reason = "only the table of images has them"))]
pub enum Needs {
    Any,
    /// It has a binary of its own where there are FP8 instructions.
    Fp8IfPresent,
    Sm90,
    /// Hopper has a binary too, which emulates the one instruction that it lacks.
    Sm120,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// Also for 8.6, and for the 16-bit form on 8.9.
    Sm80,
    Sm89,
    Sm90,
    /// The 16-bit form: what `Sm80` has, in Hopper's code.
    Sm90AsSm80,
    /// Also for 10.3.
    Sm100,
    /// For 12.x.
    Sm120,
    /// Each has the instructions of that very chip. The card that takes the second takes `Sm120` for other kernels.
    Sm120a,
    Sm121a,
    /// The 16-bit form on Jetson and on anything after Hopper, which the driver compiles.
    PtxOfSm80,
    /// For the cards that none of the others serves.
    PtxOfSm100,
}

impl Target {
    /// A cubin runs on the later minor versions of its own major one, except on Jetson. `None` for a card that is too old.
    pub fn of_card(capability: (u32, u32), is_16_bit: bool) -> Option<Self> {
        Some(match (capability, is_16_bit) {
            ((..8, _), _) => return None,
            ((8, 7), _) => Self::PtxOfSm80,
            ((8, ..9), _) | ((8, _), true) => Self::Sm80,
            ((8, _), false) => Self::Sm89,
            ((9, _), false) => Self::Sm90,
            ((9, _), true) => Self::Sm90AsSm80,
            (_, true) => Self::PtxOfSm80,
            ((10, 0 | 3), _) => Self::Sm100,
            ((12, 1), _) => Self::Sm121a,
            ((12, _), _) => Self::Sm120,
            _ => Self::PtxOfSm100,
        })
    }

    pub fn is_ptx(self) -> bool {
        matches!(self, Self::PtxOfSm80 | Self::PtxOfSm100)
    }

    /// As in kernels/base.cuh.
    pub fn instruction_set(self) -> u32 {
        match self {
            Self::Sm80 | Self::Sm90AsSm80 | Self::PtxOfSm80 => 80,
            Self::Sm89 => 89,
            Self::Sm90 | Self::Sm100 | Self::Sm120 | Self::Sm120a | Self::Sm121a | Self::PtxOfSm100 => 90,
        }
    }

    /// Without it, a kernel has no way to wait for the one before.
    pub fn has_dependent_launch(self) -> bool {
        self.instruction_set() >= 90
    }

    /// The binary that runs here, of a kernel with these needs.
    pub fn binary_for(self, needs: Needs) -> Option<Self> {
        match (needs, self) {
            (Needs::Any, Self::Sm89) => Some(Self::Sm80),
            (Needs::Any | Needs::Fp8IfPresent, Self::Sm121a) => Some(Self::Sm120),
            (Needs::Any | Needs::Fp8IfPresent, _)
            | (Needs::Sm90 | Needs::Sm120, Self::Sm90)
            | (Needs::Sm120, Self::Sm121a) => Some(self),
            (Needs::Sm120, Self::Sm120) => Some(Self::Sm120a),
            (Needs::Sm90 | Needs::Sm120, _) => None,
        }
    }
}
