//! Element types, tensor and card descriptions, per-call options and errors.
#![forbid(unsafe_code)]

mod dtype;
mod error;
mod gpu;
mod options;
mod path;
mod tensor;

pub use dtype::DType;
pub use error::{Error, ErrorKind, Result};
pub(crate) use error::{invalid, unsupported};
pub(crate) use gpu::{Gpu, MAX_CLUSTER};
pub use options::{Options, Workspace};
pub use path::Path;
pub(crate) use tensor::MAX_RANK;
pub use tensor::{Operand, Packing, Tensor};
