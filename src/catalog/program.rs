//! What is compiled: one function, for each of the targets that can run it.

use super::auxiliary::Auxiliary;
use super::format::Format;
use super::kernel::{Family, KERNELS, Kernel};
use super::target::Target;
use super::variant::Variant;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Program {
    Product(Kernel, Variant),
    Auxiliary(Auxiliary),
}

impl Program {
    #[allow(dead_code, reason = "for the build script")]
    pub fn all() -> impl Iterator<Item = Self> {
        let products = KERNELS.iter().filter(|kernel| kernel.compiled_as() == **kernel);
        let variants = |&kernel: &Kernel| {
            Variant::ALL.into_iter().filter(move |&variant| kernel.has(variant)).map(move |v| Self::Product(kernel, v))
        };
        products.flat_map(variants).chain(Auxiliary::all().map(Self::Auxiliary))
    }

    /// The function's name is `fg_` and this.
    pub fn name(self) -> String {
        match self {
            Self::Product(kernel, variant) => format!("{kernel}{}", variant.names().0),
            Self::Auxiliary(kernel) => kernel.name(),
        }
    }

    pub fn needs_hopper(self) -> bool {
        match self {
            Self::Product(kernel, _) => kernel.family != Family::Portable,
            Self::Auxiliary(kernel) => matches!(kernel, Auxiliary::IndexerLogits { .. }),
        }
    }

    /// The binary that runs where `target` is wanted, if there is one.
    pub fn binary_for(self, target: Target) -> Option<Target> {
        let uses_fp8 = match self {
            Self::Product(kernel, _) => matches!(kernel.format, Format::Scaled { .. } | Format::Fp4 { .. }),
            Self::Auxiliary(kernel) => kernel.uses_fp8(),
        };
        (target == Target::Sm90 || !self.needs_hopper()).then(|| if uses_fp8 { target } else { target.without_fp8() })
    }
}
