//! Tensor and card descriptions, per-call options and errors.
#![forbid(unsafe_code)]

mod activation;
mod cache;
mod error;
mod gpu;
mod key;
mod layout;
mod named_formats;
mod options;
mod path;
mod router;
mod tensor;

pub use activation::{ActivationKind, Swiglu};
pub(crate) use cache::Cache;
pub use error::{Error, ErrorKind, Result};
pub(crate) use error::{invalid, unsupported};
pub(crate) use gpu::{Gpu, MAX_CLUSTER};
pub(crate) use key::{KEPT_ALIGNMENT, Key};
pub use layout::{GroupLayout, HeadSplit};
pub use named_formats::NamedFormat;
pub use options::{Options, Workspace};
pub use path::Path;
pub use router::{Router, Scoring};
pub(crate) use tensor::MAX_RANK;
pub use tensor::{Indices, Operand, Packing, Tensor};

pub use crate::spec::formats::DType;
