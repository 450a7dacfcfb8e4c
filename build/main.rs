//! Compiles every architecture's kernels, and lists the compressed results for the library to embed.

#[allow(dead_code, reason = "the library uses the rest")]
#[path = "../src/arch"]
mod arch {
    pub mod auxiliary {
        pub mod entry;
        pub mod kernels;
    }
    pub mod portable {
        pub mod entry;
        pub mod kernels;
    }
    pub mod sm120 {
        pub mod entry;
        pub mod kernels;
    }
    pub mod sm90 {
        pub mod entry;
        pub mod kernels;
        pub mod weight_only {
            pub mod entry;
            pub mod kernels;
        }
    }
}
mod cache;
mod headers;
mod nvrtc;
mod source;
#[allow(dead_code, reason = "the library uses the rest")]
#[path = "../src/spec/mod.rs"]
mod spec;
mod targets;

use std::path::{Path, PathBuf};
use std::{env, fs};

use headers::Header;
use nvrtc::Nvrtc;
use rayon::prelude::*;
use source::Source;
use spec::target::Target;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const OPTIONS: [&str; 4] = ["--std=c++20", "-default-device", "--no-cache", "--ptxas-options=-v"];

fn main() {
    if let Err(error) = build() {
        eprintln!("{error}");
        std::process::exit(1);
    }
}

fn build() -> Result<()> {
    println!("cargo::rerun-if-changed=kernels");
    println!("cargo::rerun-if-changed=src/spec");
    println!("cargo::rerun-if-env-changed=FERROGEMM_BUILD_CACHE");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libferrogemm.so.1");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let images = if env::var_os("CARGO_FEATURE_KERNELS").is_some() { compile_all(&out)? } else { Vec::new() };
    Ok(fs::write(out.join("images.rs"), format!("&[{}]", images.concat()))?)
}

/// Returns the entries of the library's table, in the order of their names.
fn compile_all(out: &Path) -> Result<Vec<String>> {
    let generated = [("wgmma_widths", arch::sm90::entry::wgmma_widths()), ("decoders", source::decoders())];
    let all_headers = headers::read(Path::new("kernels"), &generated)?;
    headers::check_generated(&all_headers)?;
    let (nvrtc, wanted) = (Nvrtc::find()?, targets::wanted()?);
    let mut sources: Vec<_> = arch::sm90::entry::sources()
        .chain(arch::sm90::weight_only::entry::sources())
        .chain(arch::sm120::entry::sources())
        .chain(arch::portable::entry::sources())
        .chain(arch::auxiliary::entry::sources())
        .collect();
    sources.sort_by(|first, second| first.name.cmp(&second.name));
    let image = |source: &Source| -> Result<String> {
        let mut targets: Vec<_> = wanted.iter().filter_map(|target| target.binary_for(source.needs)).collect();
        targets.sort_by_key(|&target| target as u32);
        targets.dedup();
        // In turn, so that PTX finds its cubin's compilation in the cache.
        let binaries = targets.into_iter().map(|target| compile(&nvrtc, &all_headers, source, target, out));
        let (Source { name, needs, shared, .. }, binaries) = (source, binaries.collect::<Result<String>>()?);
        Ok(format!(
            "Image {{ name: {name:?}, needs: Needs::{needs:?}, shared: Shared::{shared:?}, binaries: &[{binaries}] }},"
        ))
    };
    let results: Vec<_> = sources.par_iter().with_max_len(1).map(image).collect();
    let failures: Vec<_> = results.iter().filter_map(|result| result.as_ref().err().map(ToString::to_string)).collect();
    if failures.is_empty() { results.into_iter().collect() } else { Err(failures.join("\n").into()) }
}

fn compile(nvrtc: &Nvrtc, all_headers: &[Header], source: &Source, target: Target, out: &Path) -> Result<String> {
    let (entry, architecture) = (&source.text(), targets::compiled_as(target));
    let (label, headers) = (format!("{}.{architecture}", source.name), headers::included_by(entry, all_headers));
    let own_options =
        [format!("--gpu-architecture={architecture}"), format!("-DINSTRUCTION_SET={}", target.instruction_set())];
    let options: Vec<_> = own_options.iter().map(String::as_str).chain(OPTIONS).collect();
    let header_parts = headers.iter().flat_map(|(name, text)| [name.as_str(), text.as_str()]);
    let key = cache::digest(header_parts.chain(options.iter().copied()).chain([nvrtc.version.as_str(), entry]));
    // For cuobjdump, also when the kernel is refused.
    let keep_readable = |cubin: &[u8]| fs::write(out.join(format!("{label}.cubin")), cubin);
    let [cubin, ptx] = cache::get_or_make(&key, ["cubin", "ptx"], || {
        let (binaries, log) = nvrtc.compile(entry, &headers, &options).map_err(|log| format!("{label}: {log}"))?;
        keep_readable(&binaries[0])?;
        refuse_slow_code(&label, &log).map(|()| binaries)
    })?;
    keep_readable(&cubin)?;
    let path = out.join(format!("{}.{target:?}.zlib", source.name));
    fs::write(&path, miniz_oxide::deflate::compress_to_vec_zlib(if target.is_ptx() { &ptx } else { &cubin }, 6))?;
    Ok(format!("(Target::{target:?}, include_bytes!({path:?})),"))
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
