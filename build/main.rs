//! Compiles every kernel in the catalogue, and lists the compressed results for the library to embed.

#[allow(dead_code, reason = "the library uses the rest")]
#[path = "../src/catalog"]
mod catalog {
    pub mod auxiliary;
    pub mod format;
    pub mod kernel;
    pub mod memory;
    pub mod params;
}
mod cache;
mod headers;
mod nvrtc;
mod source;

use std::path::{Path, PathBuf};
use std::{env, fs};

use nvrtc::Nvrtc;
use rayon::prelude::*;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const OPTIONS: [&str; 5] =
    ["--gpu-architecture=sm_90a", "--std=c++20", "-default-device", "--no-cache", "--ptxas-options=-v"];

fn main() {
    if let Err(error) = build() {
        eprintln!("{error}");
        std::process::exit(1);
    }
}

fn build() -> Result<()> {
    println!("cargo::rerun-if-changed=kernels");
    println!("cargo::rerun-if-env-changed=FERROGEMM_BUILD_CACHE");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libferrogemm.so.1");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let images = if env::var_os("CARGO_FEATURE_KERNELS").is_some() { compile_all(&out)? } else { Vec::new() };
    let entries: String = images.iter().map(|path| format!("include_bytes!({path:?}),")).collect();
    Ok(fs::write(out.join("images.rs"), format!("&[{entries}]"))?)
}

fn compile_all(out: &Path) -> Result<Vec<PathBuf>> {
    let nvrtc = Nvrtc::find()?;
    let all_headers = headers::read(Path::new("kernels"))?;
    let compile_one = |(kernel, entry): &(String, String)| -> Result<PathBuf> {
        let headers = headers::included_by(entry, &all_headers);
        let entry = &(entry.clone() + &source::layout_assertions(&headers));
        let header_parts = headers.iter().flat_map(|(name, text)| [name.as_str(), text.as_str()]);
        let key = cache::digest(header_parts.chain(OPTIONS).chain([nvrtc.version.as_str(), entry]));
        // For cuobjdump, also when the kernel is refused.
        let keep_readable = |cubin: &[u8]| fs::write(out.join(format!("{kernel}.cubin")), cubin);
        let cubin = cache::get_or_make(&key, || {
            let (cubin, log) = nvrtc.compile(entry, &headers, &OPTIONS).map_err(|log| format!("{kernel}: {log}"))?;
            keep_readable(&cubin)?;
            refuse_slow_code(kernel, &log)?;
            Ok(cubin)
        })?;
        keep_readable(&cubin)?;
        let path = out.join(format!("{kernel}.zlib"));
        fs::write(&path, miniz_oxide::deflate::compress_to_vec_zlib(&cubin, 6))?;
        Ok(path)
    };
    let results: Vec<_> = source::entry_points().par_iter().map(compile_one).collect();
    let failures: Vec<_> = results.iter().filter_map(|result| result.as_ref().err().map(ToString::to_string)).collect();
    if failures.is_empty() { results.into_iter().collect() } else { Err(failures.join("\n").into()) }
}

/// Spills and serialised wgmmas (C75xx) are the large slowdowns, and ptxas reports them only as information.
fn refuse_slow_code(kernel: &str, log: &str) -> Result<()> {
    let uses_stack =
        |line: &str| line.contains("bytes spill") && !line.contains(" 0 bytes stack frame, 0 bytes spill stores");
    match log.lines().find(|line| line.contains("(C75") || uses_stack(line)) {
        Some(line) => Err(format!("{kernel} would be slow: {}", line.trim()).into()),
        None if !log.contains("bytes spill") => Err(format!("{kernel}: ptxas gave no resource report:\n{log}").into()),
        None => Ok(()),
    }
}
