//! Compiles every kernel in the catalogue, and lists the compressed results for the library to embed.

#[allow(dead_code, unused_imports, reason = "the library uses the rest")]
#[path = "../src/catalog"]
mod catalog {
    pub mod auxiliary;
    pub mod format;
    pub mod kernel;
    pub mod memory;
    pub mod params;
    pub mod portable;
    pub mod program;
    pub mod target;
    pub mod variant;
}
mod cache;
mod headers;
mod nvrtc;
mod source;
#[allow(dead_code, reason = "the library uses the rest")]
#[path = "../src/spec/mod.rs"]
mod spec;

use std::path::{Path, PathBuf};
use std::{env, fs};

use catalog::program::Program;
use catalog::target::Target;
use headers::Header;
use nvrtc::Nvrtc;
use rayon::prelude::*;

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

/// Returns the entries of the library's table.
fn compile_all(out: &Path) -> Result<Vec<String>> {
    let (nvrtc, all_headers) = (Nvrtc::find()?, headers::read(Path::new("kernels"))?);
    headers::check_generated(&all_headers)?;
    let of_program = |program: Program| {
        Target::COMPILED
            .into_iter()
            .filter(move |&target| program.binary_for(target) == Some(target))
            .map(move |target| (program, target))
    };
    let jobs: Vec<_> = Program::all().flat_map(of_program).collect();
    let results: Vec<_> = jobs
        .par_iter()
        .with_max_len(1)
        .map(|&(program, target)| compile(&nvrtc, &all_headers, program, target, out))
        .collect();
    let failures: Vec<_> = results.iter().filter_map(|result| result.as_ref().err().map(ToString::to_string)).collect();
    if failures.is_empty() { results.into_iter().collect() } else { Err(failures.join("\n").into()) }
}

fn compile(nvrtc: &Nvrtc, all_headers: &[Header], program: Program, target: Target, out: &Path) -> Result<String> {
    let (name, entry) = (program.name(), source::entry_point(program));
    let (label, headers) = (format!("{name}.{}", target.name()), headers::included_by(&entry, all_headers));
    let entry = &entry;
    let own_options =
        [format!("--gpu-architecture={}", target.name()), format!("-DINSTRUCTION_SET={}", target.instruction_set())];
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
    let embed = |target: Target, image: &[u8]| -> Result<String> {
        let path = out.join(format!("{name}.{}.zlib", target.name()));
        fs::write(&path, miniz_oxide::deflate::compress_to_vec_zlib(image, 6))?;
        Ok(format!("({name:?}, Target::{target:?}, include_bytes!({path:?})),"))
    };
    let of_ptx = match target {
        Target::Sm80 => embed(Target::PtxOfSm80, &ptx)?,
        Target::Sm100 => embed(Target::PtxOfSm100, &ptx)?,
        _ => String::new(),
    };
    Ok(embed(target, &cubin)? + &of_ptx)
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
