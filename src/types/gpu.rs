use super::{Result, invalid};

/// The largest cluster that every Hopper card can launch.
pub(crate) const MAX_CLUSTER: u32 = 8;

/// What planning needs to know about a card.
#[derive(Clone, Debug)]
pub(crate) struct Gpu {
    pub name: String,
    pub capability: (u32, u32),
    pub sms: u32,
    /// The most that one block can have. An SM has 1 KB more, which each block costs.
    pub shared_bytes: u32,
    /// The memory's nominal bandwidth, in bytes per microsecond.
    pub bandwidth: f64,
    /// By cluster size, how many run at once with one block on each SM. Clusters cannot span GPCs, whose sizes
    /// vary from chip to chip.
    pub clusters: [u32; MAX_CLUSTER as usize + 1],
}

impl Gpu {
    /// A typical card of a model, for planning without one.
    pub fn model(name: &str) -> Result<Self> {
        let hopper = |name: &str, bandwidth: f64| Self {
            name: name.to_owned(),
            capability: (9, 0),
            sms: 132,
            shared_bytes: 232_448,
            bandwidth,
            clusters: [0, 132, 66, 39, 30, 22, 17, 15, 15],
        };
        match name.to_ascii_lowercase().as_str() {
            "h100" => Ok(hopper("H100 SXM", 3.35e6)),
            "h200" => Ok(hopper("H200", 4.81e6)),
            _ => Err(invalid!("the GPU model is {name:?}, but the models known are h100 and h200")),
        }
    }

    /// A budget of 0 means all.
    pub fn sms_within(&self, budget: u32) -> u32 {
        if budget == 0 { self.sms } else { budget.min(self.sms) }
    }

    /// More blocks than a budget would spread over SMs outside it.
    pub fn most_blocks(&self, budget: u32, per_sm: u32) -> u32 {
        if (1..self.sms).contains(&budget) { budget } else { self.sms * per_sm }
    }

    pub fn is_hopper(&self) -> bool {
        self.capability == (9, 0)
    }
}
