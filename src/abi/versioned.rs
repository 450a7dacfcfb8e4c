//! Reads and writes structs of any version, and their text.

use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;

use crate::types::{Result, invalid, unsupported};

/// No version of any struct will be longer, so a larger `struct_size` is an unset one.
const LONGEST_STRUCT: u64 = 4096;

/// A struct that starts with its size, and for which any bits are a value.
pub(crate) trait Versioned: Copy {
    /// Its size when it first appeared. This never changes.
    const FIRST_SIZE: usize;
}

unsafe fn stated_size<T: Versioned>(name: &str, pointer: *const T) -> Result<usize> {
    if pointer.is_null() {
        return Err(invalid!("{name} is a null pointer"));
    }
    // SAFETY: the caller's duty.
    match unsafe { pointer.cast::<u64>().read_unaligned() } {
        size if (T::FIRST_SIZE as u64..=LONGEST_STRUCT).contains(&size) => Ok(size as usize),
        size => Err(invalid!(
            "{name}.struct_size is {size}, but must be the size of the struct, at least {}",
            T::FIRST_SIZE
        )),
    }
}

/// Fields that the caller's version lacks read as zero. Fields that ours lacks must be zero.
pub(crate) unsafe fn read<T: Versioned>(name: &str, pointer: *const T) -> Result<T> {
    // SAFETY: the caller vouches for `struct_size` bytes.
    unsafe {
        let bytes = std::slice::from_raw_parts(pointer.cast::<u8>(), stated_size(name, pointer)?);
        let (known, newer) = bytes.split_at(bytes.len().min(size_of::<T>()));
        if newer.iter().any(|&byte| byte != 0) {
            return Err(unsupported!("{name} sets fields past byte {}, which this version does not know", known.len()));
        }
        let mut value = MaybeUninit::<T>::zeroed();
        value.as_mut_ptr().cast::<u8>().copy_from_nonoverlapping(known.as_ptr(), known.len());
        Ok(value.assume_init())
    }
}

/// Fills what both versions know, zeroes the rest, and leaves `struct_size` as it is.
pub(crate) unsafe fn write<T: Versioned>(name: &str, pointer: *mut T, value: &T) -> Result<()> {
    const SIZE_FIELD: usize = size_of::<u64>();
    // SAFETY: the caller vouches for `struct_size` bytes.
    unsafe {
        let size = stated_size(name, pointer)?;
        let (to, from) = (pointer.cast::<u8>().add(SIZE_FIELD), std::ptr::from_ref(value).cast::<u8>().add(SIZE_FIELD));
        to.write_bytes(0, size - SIZE_FIELD);
        to.copy_from_nonoverlapping(from, size.min(size_of::<T>()) - SIZE_FIELD);
    }
    Ok(())
}

pub(crate) unsafe fn optional_text<'a>(name: &str, pointer: *const c_char) -> Result<Option<&'a str>> {
    // SAFETY: the caller vouches for a C string.
    let text = (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }.to_str());
    text.transpose().map_err(|_| invalid!("{name} is not UTF-8 text"))
}

/// Cut short if need be, and always ending in a zero.
pub(crate) fn text_field<const N: usize>(text: &str) -> [c_char; N] {
    let bytes = &text.as_bytes()[..text.len().min(N - 1)];
    std::array::from_fn(|index| bytes.get(index).map_or(0, |&byte| byte as c_char))
}

pub(crate) fn check_reserved(name: &str, words: &[u32]) -> Result<()> {
    if words.iter().all(|&word| word == 0) {
        Ok(())
    } else {
        Err(unsupported!("{name}.reserved is {words:?}, but must be zero"))
    }
}
