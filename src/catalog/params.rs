//! The launch parameters.

pub use crate::spec::params::activation::*;
pub use crate::spec::params::cast::*;
pub use crate::spec::params::groups::*;
pub use crate::spec::params::indexer::*;
pub use crate::spec::params::moe::*;
pub use crate::spec::params::prenorm::*;
pub use crate::spec::params::product::*;
pub use crate::spec::params::staging::*;
pub use crate::spec::params::view::*;

/// The upper words of L2 cache hints for TMA.
pub const EVICT_NORMAL: u32 = 0x1000_0000;
pub const EVICT_FIRST: u32 = 0x12F0_0000;
