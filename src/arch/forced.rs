//! A plan as text, such as `wide_128x256,share=weights,stages=4`. What a forced kernel leaves out, the planner picks.

use std::fmt;
use std::ops::RangeInclusive;

use super::plan::{Cluster, Plan, Spread};
use super::request::Request;
use crate::types::{MAX_CLUSTER, Result, invalid};

const MOST_STAGES: u32 = 16;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Settings {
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

impl Settings {
    /// The parts that follow the kernel's name.
    pub fn parse<'a>(parts: impl Iterator<Item = &'a str>) -> Result<Self> {
        let mut settings = Self::default();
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
                "split" => settings.splits = number(1..=MAX_CLUSTER)?,
                "stages" => settings.stages = number(2..=MOST_STAGES)?,
                "per_sm" => settings.per_sm = number(1..=4)?,
                "raster_group" => settings.raster_group = number(1..=64)?,
                "early" => settings.early = number(0..=128)?,
                "late_trigger" => settings.late_trigger = number(0..=1)?,
                "share" => {
                    let unknown = || {
                        invalid!(
                            "the forced kernel has {part:?}, but share must be none, weights, tokens or (with groups) either"
                        )
                    };
                    settings.share = Some(SHARES.iter().find(|(name, _)| *name == value).ok_or_else(unknown)?.1);
                }
                _ => {
                    return Err(invalid!(
                        "the forced kernel has {part:?}, but its settings are split, share, stages, per_sm, raster_group, early and late_trigger"
                    ));
                }
            }
        }
        Ok(settings)
    }

    /// An architecture's plan, with what is forced of the things that any plan can take.
    pub fn applied_to(&self, plan: Plan, request: &Request) -> Plan {
        let rows = self.raster_group.unwrap_or(plan.raster_group);
        let raster_group = match request.shape.grouping {
            Some(_) => rows.next_multiple_of(plan.cluster.sharing_blocks()),
            None => rows.min(plan.grid.0),
        };
        Plan { raster_group, late_trigger: self.late_trigger.map_or(plan.late_trigger, |late| late == 1), ..plan }
    }

    pub fn allows_spread(&self, spread: &Spread) -> bool {
        self.per_sm.is_none_or(|wanted| wanted == spread.per_sm)
    }

    pub fn allows(&self, cluster: Cluster) -> bool {
        let share = if cluster.splits() > 1 { Cluster::Alone } else { cluster };
        self.splits.is_none_or(|splits| splits == cluster.splits()) && self.share.is_none_or(|wanted| wanted == share)
    }
}

/// It follows the name of its kernel.
impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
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
