//! Asks the driver whose memory a pointer is, since a kernel that faults takes the whole CUDA context with it.

use std::ffi::c_void;
use std::ops::Range;

use cudarc::driver::sys::CUDA_POINTER_ATTRIBUTE_ACCESS_FLAGS::*;
use cudarc::driver::sys::CUmemorytype::{CU_MEMORYTYPE_DEVICE, CU_MEMORYTYPE_HOST};
use cudarc::driver::sys::CUpointer_attribute::{self, *};

use super::device::Device;
use super::driver::{Driver, call};
use super::stream::Stream;
use crate::steps::view::View;
use crate::types::{Result, invalid};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    /// Pageable, or not mapped at all.
    Unknown,
    Pinned,
    Gpu(u32),
    Managed,
}

/// An address that the driver does not know gives zeros.
fn attributes<const N: usize>(driver: &Driver, address: usize, wanted: [CUpointer_attribute; N]) -> Result<[u64; N]> {
    let mut values = [0u64; N];
    let slots = values.each_mut().map(|value| std::ptr::from_mut(value).cast::<c_void>());
    // SAFETY: each attribute that is asked for here fills at most eight bytes.
    unsafe { call!(driver, cuPointerGetAttributes(N as u32, wanted.as_ptr(), slots.as_ptr(), address as u64))? };
    Ok(values)
}

/// It also returns the allocation, or for mapped memory the reserved range.
fn locate(driver: &Driver, address: usize) -> Result<(Place, Range<i128>)> {
    let wanted = [
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
        CU_POINTER_ATTRIBUTE_IS_MANAGED,
        CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
        CU_POINTER_ATTRIBUTE_RANGE_SIZE,
    ];
    let [kind, ordinal, is_managed, start, size] = attributes(driver, address, wanted)?;
    let place = match kind {
        _ if is_managed != 0 => Place::Managed,
        _ if kind == CU_MEMORYTYPE_DEVICE as u64 => Place::Gpu(ordinal as u32),
        _ if kind == CU_MEMORYTYPE_HOST as u64 => Place::Pinned,
        _ => Place::Unknown,
    };
    Ok((place, i128::from(start)..i128::from(start) + i128::from(size)))
}

/// The context that `enter` chose must be current for all of these.
impl Device {
    pub fn check_view(&self, view: &View, is_written: bool, stream: Stream) -> Result<()> {
        let ((place, allocation), name, ours) = (locate(self.driver, view.address)?, view.name, self.ordinal);
        let refusal =
            |place: &str, rule: &str| invalid!("{name} is {place}, but the context is for GPU {ours}, which {rule}");
        match place {
            // What a graph allocates for itself is unknown to the driver until the graph runs.
            Place::Unknown if self.is_capturing(stream)? && !is_readable(view.address) => return Ok(()),
            Place::Unknown => return Err(refusal("in host memory", "reaches only such as is pinned")),
            Place::Pinned if !self.has_mapped(view, is_written)? => {
                return Err(refusal("in host memory", "has not mapped it at that address, or only for reading"));
            }
            Place::Gpu(other) if other != ours && !self.has_mapped(view, is_written)? => {
                return Err(refusal(&format!("on GPU {other}"), "has no peer access to it"));
            }
            _ => {}
        }
        self.check_extent(view, &allocation)
    }

    fn has_mapped(&self, view: &View, is_written: bool) -> Result<bool> {
        let wanted = [CU_POINTER_ATTRIBUTE_DEVICE_POINTER, CU_POINTER_ATTRIBUTE_ACCESS_FLAGS];
        let [address, access] = attributes(self.driver, view.address, wanted)?;
        let needed =
            if is_written { CU_POINTER_ATTRIBUTE_ACCESS_FLAG_READWRITE } else { CU_POINTER_ATTRIBUTE_ACCESS_FLAG_READ };
        Ok(address == view.address as u64 && access >= needed as u64)
    }

    fn check_extent(&self, view: &View, allocation: &Range<i128>) -> Result<()> {
        let span = view.span();
        let outside = [span.start, span.end - 1].into_iter().find(|byte| !allocation.contains(byte));
        let Some(byte) = outside.filter(|_| !allocation.is_empty()) else { return Ok(()) };
        // Ranges that were reserved or registered side by side make one buffer. Plain allocations never do.
        let [is_plain] = attributes(self.driver, view.address, [CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE])?;
        if is_plain == 0 && locate(self.driver, byte as usize)?.0 != Place::Unknown {
            return Ok(());
        }
        Err(invalid!(
            "{} reaches from {:#x} to {:#x} by its shape and strides, but its allocation only from {:#x} to {:#x}",
            view.name,
            span.start,
            span.end,
            allocation.start,
            allocation.end
        ))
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
        Ok((Place::Gpu(ordinal), _)) => {
            Err(invalid!("{} is on GPU {ordinal}, but the context is for the CPU", view.name))
        }
        _ => Ok(()),
    })
}
