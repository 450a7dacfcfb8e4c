/// What kind of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The arguments break a rule, on any device.
    Invalid,
    /// The arguments make sense, but this build or this device cannot run them.
    Unsupported,
    /// There is no usable NVIDIA driver, or no GPU.
    NoDevice,
    /// The driver refused a call.
    Driver,
    /// A bug in this library.
    Internal,
    /// The workspace is missing, or smaller than the query says.
    NeedsWorkspace,
}

/// A failed call. Unless the driver failed, it launched and wrote nothing.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
    needed_workspace: u64,
}

/// The result of a call.
pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), needed_workspace: 0 }
    }

    pub(crate) fn of_workspace(given: u64, needed: u64) -> Self {
        let message =
            format!("the workspace has {given} bytes, but these arguments need {needed}, as their query says");
        Self { needed_workspace: needed, ..Self::new(ErrorKind::NeedsWorkspace, message) }
    }

    /// The bytes of workspace that the call lacked, in all; 0 unless the kind is [`ErrorKind::NeedsWorkspace`].
    pub fn needed_workspace(&self) -> u64 {
        self.needed_workspace
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

macro_rules! invalid {
    ($($message:tt)*) => { $crate::types::Error::new($crate::types::ErrorKind::Invalid, format!($($message)*)) };
}
macro_rules! unsupported {
    ($($message:tt)*) => { $crate::types::Error::new($crate::types::ErrorKind::Unsupported, format!($($message)*)) };
}
pub(crate) use {invalid, unsupported};
