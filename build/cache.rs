//! Compiled kernels by content, outside `target/`, so that every profile, clippy and pip share them.

use std::path::PathBuf;
use std::{env, fs};

use sha2::{Digest, Sha256};

use crate::Result;

/// scripts/fetch-nvrtc picks the same folder.
pub fn folder() -> PathBuf {
    let set = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let user_cache =
        || set("XDG_CACHE_HOME").or_else(|| Some(set("HOME")?.join(".cache"))).unwrap_or_else(env::temp_dir);
    set("FERROGEMM_BUILD_CACHE").unwrap_or_else(|| user_cache().join("ferrogemm"))
}

pub fn digest<'a>(parts: impl IntoIterator<Item = &'a str>) -> String {
    let mut hasher = Sha256::new();
    for part in parts {
        hasher.update(part);
        hasher.update([0]);
    }
    hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect()
}

/// A file for each of the extensions.
pub fn get_or_make(
    key: &str,
    extensions: [&str; 2],
    make: impl FnOnce() -> Result<[Vec<u8>; 2]>,
) -> Result<[Vec<u8>; 2]> {
    let kernels = folder().join("kernels");
    let paths = extensions.map(|extension| kernels.join(key).with_extension(extension));
    if let [Ok(first), Ok(second)] = paths.each_ref().map(fs::read) {
        return Ok([first, second]);
    }
    let contents = make()?;
    // The rename keeps a concurrent build from reading half a file. A cache that cannot be written only costs time.
    let partial = kernels.join(key).with_extension(std::process::id().to_string());
    for (path, bytes) in paths.iter().zip(&contents) {
        let _ = fs::create_dir_all(&kernels)
            .and_then(|()| fs::write(&partial, bytes))
            .and_then(|()| fs::rename(&partial, path));
    }
    Ok(contents)
}
