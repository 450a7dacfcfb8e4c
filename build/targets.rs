//! The targets that a build has.

use std::env;

use crate::Result;
use crate::spec::target::Target::{
    self, PtxOfSm80, PtxOfSm100, Sm80, Sm89, Sm90, Sm90AsSm80, Sm100, Sm120, Sm120a, Sm121a,
};

const VARIABLE: &str = "FERROGEMM_ARCHITECTURES";

/// Each name has what its cards run on their own path, and on portable16.
const ARCHITECTURES: [(&str, &[Target]); 5] = [
    ("sm_80", &[Sm80, PtxOfSm80]),
    ("sm_89", &[Sm89, Sm80]),
    ("sm_90", &[Sm90, Sm90AsSm80]),
    ("sm_100", &[Sm100, PtxOfSm100, PtxOfSm80]),
    ("sm_120", &[Sm120, Sm121a, PtxOfSm80]),
];

pub fn wanted() -> Result<Vec<Target>> {
    println!("cargo::rerun-if-env-changed={VARIABLE}");
    let (stated, known) = (env::var(VARIABLE).unwrap_or_default(), ARCHITECTURES.map(|(name, _)| name));
    let names: Vec<_> = stated.split([',', ';', ' ']).filter(|name| !name.is_empty()).collect();
    if let Some(name) = names.iter().find(|name| !known.contains(name)) {
        return Err(format!("{VARIABLE} has {name:?}, but the names known are {}", known.join(", ")).into());
    }
    let chosen = ARCHITECTURES.into_iter().filter(|(name, _)| names.is_empty() || names.contains(name));
    Ok(chosen.flat_map(|(_, targets)| targets).copied().collect())
}

/// What NVRTC compiles for: PTX is the by-product of a cubin.
pub fn compiled_as(target: Target) -> &'static str {
    match target {
        Sm80 | PtxOfSm80 => "sm_80",
        Sm89 => "sm_89",
        Sm90 => "sm_90a",
        Sm90AsSm80 => "sm_90",
        Sm100 | PtxOfSm100 => "sm_100",
        Sm120 => "sm_120",
        Sm120a => "sm_120a",
        Sm121a => "sm_121a",
    }
}
