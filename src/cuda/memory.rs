//! Asks the driver whose memory a pointer is, since a kernel that faults takes the whole CUDA context with it.

use std::ffi::c_void;

use cudarc::driver::sys::CUmemorytype::CU_MEMORYTYPE_DEVICE;
use cudarc::driver::sys::CUpointer_attribute::*;

use super::driver::call;
use super::{Device, Driver, Stream};
use crate::problem::View;
use crate::types::{Result, invalid};

enum Place {
    Host,
    Gpu(u32),
    Managed,
}

fn locate(driver: &Driver, address: usize) -> Result<Place> {
    let attributes =
        [CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CU_POINTER_ATTRIBUTE_IS_MANAGED];
    let mut values = [0u32; 3];
    let slots = values.each_mut().map(|value| std::ptr::from_mut(value).cast::<c_void>());
    // SAFETY: each of these attributes fills at most four bytes. An address the driver does not know gives zeros.
    unsafe { call!(driver, cuPointerGetAttributes(3, attributes.as_ptr(), slots.as_ptr(), address as u64))? };
    Ok(match values {
        [_, _, managed] if managed != 0 => Place::Managed,
        [kind, ordinal, _] if kind == CU_MEMORYTYPE_DEVICE as u32 => Place::Gpu(ordinal),
        _ => Place::Host,
    })
}

impl Device {
    /// Our context must be current.
    pub fn check_own_memory<'a>(&self, mut views: impl Iterator<Item = &'a View>, stream: Stream) -> Result<()> {
        let ours = self.ordinal;
        views.try_for_each(|view| match locate(self.driver, view.address)? {
            // What a graph allocates for itself is unknown to the driver until the graph runs.
            Place::Host if self.is_capturing(stream)? && !is_readable(view.address) => Ok(()),
            Place::Host => Err(invalid!("{} is in host memory, but the context is for GPU {ours}", view.name)),
            Place::Gpu(other) if other != ours => {
                Err(invalid!("{} is on GPU {other}, but the context is for GPU {ours}", view.name))
            }
            _ => Ok(()),
        })
    }

    fn is_capturing(&self, stream: Stream) -> Result<bool> {
        let mut status = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(self.driver, cuStreamIsCapturing(stream.0, &mut status))? };
        Ok(status != 0)
    }
}

/// The operating system does the reading, so an address that is not mapped gives an error and no fault.
fn is_readable(address: usize) -> bool {
    let mut byte = 0u8;
    let [to, from] =
        [(&raw mut byte).cast(), address as *mut c_void].map(|iov_base| libc::iovec { iov_base, iov_len: 1 });
    // SAFETY: only `byte` is written.
    unsafe { libc::process_vm_readv(libc::getpid(), &to, 1, &from, 1, 0) == 1 }
}

/// A process that has not loaded and started the driver has no device memory.
pub(crate) fn check_host_memory<'a>(mut views: impl Iterator<Item = &'a View>) -> Result<()> {
    let Some(driver) = Driver::if_loaded() else { return Ok(()) };
    views.try_for_each(|view| match locate(driver, view.address) {
        Ok(Place::Gpu(ordinal)) => Err(invalid!("{} is on GPU {ordinal}, but the context is for the CPU", view.name)),
        _ => Ok(()),
    })
}
