//! Runs the library's own checks on a card, on a stream of their own.

use std::ptr;

use cudarc::driver::sys::CUstream_flags::CU_STREAM_NON_BLOCKING;

use super::device::Device;
use super::driver::call;
use super::stream::Stream;
use crate::types::Result;

impl Device {
    /// Calls `work` with the address of a copy of the bytes, and then reads that back. A graph capture may be under way.
    /// Freeing the copy may wait for the card's other work.
    pub fn round_trip(&self, bytes: &mut [u8], work: impl FnOnce(usize, Stream) -> Result<()>) -> Result<()> {
        let (_current, driver) = (self.make_current()?, self.driver);
        // SAFETY: the pointers are to locals, and the stream has ended its work before either memory goes.
        self.outside_capture(|| unsafe {
            let (mut stream, mut address) = (ptr::null_mut(), 0);
            call!(driver, cuStreamCreate(&mut stream, CU_STREAM_NON_BLOCKING as u32))?;
            let done = call!(driver, cuMemAlloc_v2(&mut address, bytes.len())).and_then(|()| {
                let queued = call!(driver, cuMemcpyHtoDAsync_v2(address, bytes.as_ptr(), bytes.len(), stream))
                    .and_then(|()| work(address, Stream(stream)))
                    .and_then(|()| {
                        call!(driver, cuMemcpyDtoHAsync_v2(bytes.as_mut_ptr(), address, bytes.len(), stream))
                    });
                queued.and(call!(driver, cuStreamSynchronize(stream))).and(call!(driver, cuMemFree_v2(address)))
            });
            done.and(call!(driver, cuStreamDestroy_v2(stream)))
        })
    }
}
