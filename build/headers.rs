//! The kernels' headers.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use sha2::{Digest, Sha256};

use crate::Result;

/// A name and a text.
pub type Header = (String, String);

/// Every header by the name it is included under.
pub fn read(root: &Path, generated: &[(&str, String)]) -> Result<Vec<Header>> {
    let mut found: Vec<_> = generated.iter().map(|(name, text)| (format!("{name}.cuh"), text.clone())).collect();
    let mut folders = vec![root.to_owned()];
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(folder)? {
            let path = entry?.path();
            if path.is_dir() {
                folders.push(path);
            } else if path.extension().is_some_and(|extension| extension == "cuh") {
                found.push((path.strip_prefix(root)?.display().to_string(), fs::read_to_string(&path)?));
            }
        }
    }
    found.sort();
    Ok(found)
}

/// A stale one would make a kernel misread its parameters.
pub fn check_generated(all: &[Header]) -> Result<()> {
    for (name, text) in all.iter().filter(|header| header.0.starts_with("params/")) {
        let digest = Sha256::digest(fs::read(Path::new("src/spec").join(name).with_extension("rs"))?);
        if !text.contains(&digest.iter().take(8).map(|byte| format!("{byte:02x}")).collect::<String>()) {
            return Err(format!("kernels/{name} is out of date: run `make generate`").into());
        }
    }
    Ok(())
}

/// Only these go into a kernel's cache key, so that a change rebuilds what it touches.
pub fn included_by(source: &str, all: &[Header]) -> Vec<Header> {
    let (mut names, mut unread) = (BTreeSet::new(), vec![source]);
    while let Some(text) = unread.pop() {
        for name in text.lines().filter_map(|line| line.trim().strip_prefix("#include \"")?.strip_suffix('"')) {
            if names.insert(name) {
                unread.extend(all.iter().filter(|header| header.0 == name).map(|header| header.1.as_str()));
            }
        }
    }
    all.iter().filter(|header| names.contains(header.0.as_str())).cloned().collect()
}
