//! A plan as text, such as `wide_128x256,share=weights,stages=4`. What a forced kernel leaves out, the planner picks.

use std::fmt;
use std::ops::RangeInclusive;

use super::{Cluster, Plan};
use crate::catalog::kernel::KERNELS;
use crate::catalog::memory::MAX_STAGES;
use crate::types::{MAX_CLUSTER, Result, invalid};

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Spec {
    pub kernel: Option<usize>,
    pub splits: Option<u32>,
    pub share: Option<Cluster>,
    pub stages: Option<u32>,
    pub per_sm: Option<u32>,
    pub raster_group: Option<u32>,
    pub early: Option<u32>,
    pub late_trigger: Option<u32>,
}

const SHARES: [(&str, Cluster); 4] = [
    ("none", Cluster::Alone),
    ("weights", Cluster::ShareWeights),
    ("tokens", Cluster::ShareTokens),
    ("either", Cluster::ShareEither),
];

impl Spec {
    pub fn parse(text: &str) -> Result<Self> {
        let mut parts = text.split(',').map(str::trim);
        let name = parts.next().unwrap_or_default();
        let Some(kernel) = KERNELS.iter().position(|kernel| kernel.to_string() == name) else {
            return Err(invalid!("the forced kernel {name:?} is not in the catalogue, which `ferrogemm info` lists"));
        };
        let mut spec = Self { kernel: Some(kernel), ..Self::default() };
        for part in parts {
            let (key, value) = part.split_once('=').unwrap_or((part, ""));
            let number = |range: RangeInclusive<u32>| match value.parse() {
                Ok(number) if range.contains(&number) => Ok(Some(number)),
                _ => Err(invalid!(
                    "the forced kernel has {part:?}, but {key} must be from {} to {}",
                    range.start(),
                    range.end()
                )),
            };
            match key {
                "split" => spec.splits = number(1..=MAX_CLUSTER)?,
                "stages" => spec.stages = number(2..=MAX_STAGES)?,
                "per_sm" => spec.per_sm = number(1..=4)?,
                "raster_group" => spec.raster_group = number(1..=64)?,
                "early" => spec.early = number(0..=128)?,
                "late_trigger" => spec.late_trigger = number(0..=1)?,
                "share" => {
                    let unknown = || {
                        invalid!(
                            "the forced kernel has {part:?}, but share must be none, weights, tokens or (with groups) either"
                        )
                    };
                    spec.share = Some(SHARES.iter().find(|(name, _)| *name == value).ok_or_else(unknown)?.1);
                }
                _ => {
                    return Err(invalid!(
                        "the forced kernel has {part:?}, but its settings are split, share, stages, per_sm, raster_group, early and late_trigger"
                    ));
                }
            }
        }
        Ok(spec)
    }

    pub fn allows(&self, cluster: Cluster) -> bool {
        let share = if cluster.splits() > 1 { Cluster::Alone } else { cluster };
        self.splits.is_none_or(|splits| splits == cluster.splits()) && self.share.is_none_or(|wanted| wanted == share)
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.kernel())?;
        let share = SHARES.iter().find(|(_, cluster)| *cluster == self.cluster).unwrap_or(&SHARES[0]).0;
        write!(
            f,
            ",split={},share={share},stages={},per_sm={},raster_group={},early={},late_trigger={}",
            self.cluster.splits(),
            self.stages,
            self.per_sm,
            self.raster_group,
            self.early,
            u32::from(self.late_trigger)
        )
    }
}
