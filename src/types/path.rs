use std::str::FromStr;

use super::error::{Error, Result, invalid};

const VARIABLE: &str = "FERROGEMM_PATH";

/// The kernels that a GPU's context runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Path {
    /// Tuned for compute capability 9.0.
    Hopper,
    /// For any card since 8.0. One without FP8 instructions takes `Portable16` in its place.
    Portable,
    /// The same with only the instructions of 8.0, which widens FP8 to 16 bits.
    Portable16,
    /// For compute capability 12.0 and 12.1. Hopper runs it too, for tests, and emulates its block-scaled instruction.
    Sm120,
}

impl Path {
    /// As `FERROGEMM_PATH` and the queries spell it.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Hopper => "hopper",
            Self::Portable => "portable",
            Self::Portable16 => "portable16",
            Self::Sm120 => "sm120",
        }
    }

    pub(crate) fn from_environment() -> Result<Option<Self>> {
        let stated = std::env::var_os(VARIABLE).filter(|value| !value.is_empty());
        stated.map(|value| value.to_string_lossy().parse().map_err(|error| invalid!("{VARIABLE}: {error}"))).transpose()
    }
}

impl FromStr for Path {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let known = [Self::Hopper, Self::Sm120, Self::Portable, Self::Portable16];
        known
            .into_iter()
            .find(|path| path.name().eq_ignore_ascii_case(name.trim()))
            .ok_or_else(|| invalid!("the path is {name:?}, but must be hopper, sm120, portable or portable16"))
    }
}
