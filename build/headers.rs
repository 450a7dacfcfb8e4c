//! The kernels' headers.

use std::collections::BTreeSet;
use std::fs;
use std::ops::Range;
use std::path::Path;

use sha2::{Digest, Sha256};

use crate::Result;
use crate::catalog::kernel::{Family, KERNELS};

/// A name and a text.
pub type Header = (String, String);

/// Every header by the name it is included under, the generated one too.
pub fn read(root: &Path) -> Result<Vec<Header>> {
    let mut found = vec![("wgmma_widths.cuh".to_owned(), wgmma_widths())];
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

fn wgmma_widths() -> String {
    let mixed_rows = KERNELS.iter().filter(|kernel| kernel.is_mixed()).flat_map(|kernel| (8..=kernel.rows).step_by(8));
    let widths: BTreeSet<_> = KERNELS
        .iter()
        .filter(|kernel| kernel.family != Family::Portable)
        .flat_map(|kernel| [kernel.mma_width(), kernel.columns])
        .chain(mixed_rows)
        .collect();
    let specialise = |width| {
        let methods = ["e4m3", "e4m3_from_registers", "bf16", "fp16"].map(|name| wgmma(width, name)).concat();
        format!("template <> struct Wgmma<{width}> {{\n{methods}}};\n")
    };
    format!("template <int N> struct Wgmma;\n{}", widths.into_iter().map(specialise).collect::<String>())
}

/// Only the 16-bit types can be transposed.
fn wgmma(width: u32, name: &str) -> String {
    let (count, element, k) = (width / 2, name[..4].replace("fp", "f"), if name.starts_with("e4m3") { 32 } else { 16 });
    let list = |range: Range<u32>, item: fn(u32) -> String| range.map(item).collect::<Vec<_>>().join(", ");
    let (numbered, a_at) = (|i| format!("%{i}"), count + 2);
    let (a_type, a_operand, a_inputs) = if name.ends_with("registers") {
        ("const u32*", format!("{{{}}}", list(a_at..a_at + 4, numbered)), list(0..4, |i| format!("\"r\"(a[{i}])")))
    } else {
        ("u64", numbered(a_at), "\"l\"(a)".to_owned())
    };
    let (template, immediates, inputs) = match k {
        16 => ("template <int TA, int TB>", format!(", %{}, %{}", count + 3, count + 4), ", \"n\"(TA), \"n\"(TB)"),
        _ => ("", String::new(), ""),
    };
    format!(
        "{template} static DEVICE void {name}(float* d, {a_type} a, u64 b, int accumulate) {{ \
         asm volatile(\"{{.reg .pred p; setp.ne.b32 p, %{}, 0; \
         wgmma.mma_async.sync.aligned.m64n{width}k{k}.f32.{element}.{element} {{{}}}, {a_operand}, %{count}, p, 1, 1{immediates};}}\" \
         : {} : \"l\"(b), \"r\"(accumulate), {a_inputs}{inputs}); }}\n",
        count + 1,
        list(0..count, numbered),
        list(0..count, |i| format!("\"+f\"(d[{i}])")),
    )
}
