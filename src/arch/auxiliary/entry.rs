//! The CUDA source of each auxiliary kernel, for the build.

use super::kernels::all;
use crate::source::Source;
use crate::spec::program::Shared;
use crate::spec::target::Needs;

pub fn sources() -> impl Iterator<Item = Source> {
    all().map(|kernel| {
        let (header, threads, bytes) = (kernel.header, kernel.threads, kernel.shared_bytes);
        // A kernel whose sizes the host counts on asserts them.
        let sizes = format!("LAUNCH_THREADS = {threads}, LAUNCH_SHARED_BYTES = {bytes}");
        Source {
            name: kernel.name.to_owned(),
            needs: kernel.needs,
            shared: if kernel.needs == Needs::Sm90 { Shared::Stages } else { Shared::UpTo(bytes) },
            prelude: format!("constexpr unsigned {sizes};\n#include \"{header}.cuh\""),
            bounds: (threads, kernel.resident),
            types: kernel.types,
            call: format!("{}(params{})", kernel.function, if kernel.types.1.is_some() { ", maps" } else { "" }),
        }
    })
}
