use super::error::{Result, invalid, unsupported};
use super::path::Path;
use crate::spec::target::Target;

/// The largest cluster that every Hopper card can launch.
pub(crate) const MAX_CLUSTER: u32 = 8;

/// The most that a block has on the sm120 path.
const SM120_SHARED_BYTES: u32 = 101_376;

/// Each with its name, compute capability, SMs, shared memory and bandwidth, from NVIDIA's data sheets.
type Model = (&'static str, &'static str, (u32, u32), u32, u32, f64);
const MODELS: [Model; 12] = [
    ("a100", "A100 SXM", (8, 0), 108, 166_912, 2.04e6),
    ("rtx3090", "RTX 3090", (8, 6), 82, 101_376, 0.94e6),
    ("l40s", "L40S", (8, 9), 142, 101_376, 0.86e6),
    ("rtx4090", "RTX 4090", (8, 9), 128, 101_376, 1.01e6),
    ("h100", "H100 SXM", (9, 0), 132, 232_448, 3.35e6),
    ("h100pcie", "H100 PCIe", (9, 0), 114, 232_448, 2.0e6),
    ("h20", "H20", (9, 0), 78, 232_448, 4.0e6),
    ("h200", "H200", (9, 0), 132, 232_448, 4.81e6),
    ("b200", "B200", (10, 0), 148, 232_448, 7.7e6),
    ("rtx5090", "RTX 5090", (12, 0), 170, 101_376, 1.79e6),
    ("rtxpro6000", "RTX PRO 6000", (12, 0), 188, 101_376, 1.79e6),
    ("spark", "DGX Spark", (12, 1), 48, 101_376, 0.27e6),
];

/// By a word in a Hopper card's name, an SM's dense FP8 rate in TFLOP/s, from the same sheets. The driver does not tell it.
const TENSOR_RATES: [(&str, f64); 3] = [("H20", 296.0 / 78.0), ("PCIe", 1513.0 / 114.0), ("NVL", 1671.0 / 132.0)];
/// That of the others: H100 and H800 SXM, H200 and GH200.
const FULL_TENSOR_RATE: f64 = 1979.0 / 132.0;

/// What planning needs to know about a card.
#[derive(Clone, Debug)]
pub(crate) struct Gpu {
    pub name: String,
    pub capability: (u32, u32),
    /// `None` for a card that is too old.
    pub path: Option<Path>,
    /// Why it has not the path that it should have.
    pub demotion: Option<String>,
    pub sms: u32,
    /// The most that one block can have. An SM has 1 KB more, which each block costs.
    pub shared_bytes: u32,
    /// The memory's nominal bandwidth, in bytes per microsecond.
    pub bandwidth: f64,
    /// What its tensor cores take, over the time of those that Hopper's cost models were fitted on.
    pub tensor_slowdown: f64,
    /// By cluster size, how many run at once with one block on each SM. Clusters cannot span GPCs, whose sizes
    /// vary from chip to chip.
    pub clusters: [u32; MAX_CLUSTER as usize + 1],
}

impl Gpu {
    /// On its best path. Counting clusters takes a context, so those counts are left at 0.
    pub fn new(name: String, capability: (u32, u32), sms: u32, shared_bytes: u32, bandwidth: f64) -> Self {
        let path = match capability {
            (..8, _) => None,
            (8, ..9) => Some(Path::Portable16),
            (9, 0) => Some(Path::Hopper),
            (12, 0 | 1) => Some(Path::Sm120),
            _ => Some(Path::Portable),
        };
        let rate = TENSOR_RATES.iter().find(|(word, _)| name.split([' ', '-']).any(|part| part == *word));
        let tensor_slowdown = rate.map_or(1.0, |(_, rate)| FULL_TENSOR_RATE / rate);
        Self {
            name,
            capability,
            path,
            demotion: None,
            sms,
            shared_bytes,
            bandwidth,
            tensor_slowdown,
            clusters: no_clusters(sms),
        }
    }

    pub fn model_names() -> impl Iterator<Item = &'static str> {
        MODELS.iter().map(|model| model.0)
    }

    /// A typical card of a model, for planning without one.
    pub fn model(name: &str) -> Result<Self> {
        let Some(&(_, name, capability, sms, shared_bytes, bandwidth)) =
            MODELS.iter().find(|model| model.0.eq_ignore_ascii_case(name))
        else {
            let known = Self::model_names().collect::<Vec<_>>().join(", ");
            return Err(invalid!("the GPU model is {name:?}, but the models known are {known}"));
        };
        let gpu = Self::new(name.to_owned(), capability, sms, shared_bytes, bandwidth);
        let clusters = match gpu.path {
            Some(Path::Hopper) => [0, 132, 66, 39, 30, 22, 17, 15, 15].map(|count| count * sms / 132),
            Some(Path::Sm120) => std::array::from_fn(|size| sms.checked_div(size as u32).unwrap_or(0)),
            _ => gpu.clusters,
        };
        Ok(Self { clusters, ..gpu })
    }

    /// `None` keeps its best.
    pub fn on_path(self, wanted: Option<Path>) -> Result<Self> {
        match (wanted, self.path) {
            (Some(Path::Sm120), Some(Path::Hopper)) => {
                Ok(Self { path: wanted, shared_bytes: SM120_SHARED_BYTES, ..self })
            }
            (Some(tuned @ (Path::Hopper | Path::Sm120)), Some(own)) if tuned != own => {
                let ((major, minor), needed) =
                    (self.capability, if tuned == Path::Hopper { "9.0" } else { "12.0, 12.1 or 9.0" });
                Err(unsupported!(
                    "the path is {}, but {} has compute capability {major}.{minor}, not {needed}",
                    tuned.name(),
                    self.name
                ))
            }
            (Some(Path::Portable | Path::Portable16), Some(Path::Hopper | Path::Sm120 | Path::Portable)) => {
                Ok(Self { path: wanted, clusters: no_clusters(self.sms), ..self })
            }
            _ => Ok(self),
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

    pub fn has_all_sms(&self, budget: u32) -> bool {
        self.sms_within(budget) == self.sms
    }

    /// Whether the kernels of its path use clusters.
    pub fn has_clusters(&self) -> bool {
        matches!(self.path, Some(Path::Hopper | Path::Sm120))
    }

    /// The binaries that it runs on its path.
    pub fn target(&self) -> Option<Target> {
        Target::of_card(self.capability, self.path == Some(Path::Portable16))
    }

    /// Says whether the library has kernels for it.
    pub fn check_supported(&self) -> Result<()> {
        let ((major, minor), name) = (self.capability, &self.name);
        let too_old =
            || unsupported!("{name} has compute capability {major}.{minor}, but the GPU kernels need 8.0 or later");
        self.path.map(drop).ok_or_else(too_old)
    }
}

fn no_clusters(sms: u32) -> [u32; MAX_CLUSTER as usize + 1] {
    std::array::from_fn(|size| if size == 1 { sms } else { 0 })
}
