//! Turns each page's Rust blocks into modules.
//!
//! Each block's module is inside that of the block before it. So a block can use what its page has
//! shown earlier, and replace it, as a reader would. Its tests run, and so does its `main` unless
//! the block is marked `no_run`.

use std::error::Error;
use std::fs;
use std::path::{Path, PathBuf};

/// `scripts/check-adapter` builds and runs these, with an adapter outside the workspace.
const BUILT_ELSEWHERE: [&str; 3] = ["tests/minimal.rs", "tests/suite.rs", "src/bin/my-ferrybus.rs"];

fn modules(page: &Path, elsewhere: &[String]) -> Result<String, Box<dyn Error>> {
    let (text, mut source, mut depth) = (fs::read_to_string(page)?, String::new(), 0);
    let mut lines = (1..).zip(text.lines());
    while let Some((number, fence)) = lines.find(|it| it.1.trim_start().starts_with("```rust")) {
        let block = lines.by_ref().map(|it| it.1).take_while(|line| line.trim() != "```");
        let code = String::from_iter(block.map(|line| format!("{line}\n")));
        let runs = match fence.trim() {
            "```rust" => code.contains("fn main("),
            "```rust,no_run" => false,
            _ => {
                return Err(format!("{}:{number}: every block must compile", page.display()).into());
            }
        };
        if !elsewhere.contains(&code) {
            let run = if runs { "#[test] fn runs() { crate::run(main) }" } else { "" };
            let imports = if depth > 0 { "use super::*;" } else { "" };
            source += &format!("mod line_{number} {{ {imports} {run}\n{code}");
            depth += 1;
        }
    }
    let name = page.file_stem().unwrap_or_default().to_string_lossy().replace('-', "_");
    Ok(format!(
        "#[allow(unused)] mod {} {{\n{source}{}}}\n",
        name.to_lowercase(),
        "}".repeat(depth)
    ))
}

fn main() -> Result<(), Box<dyn Error>> {
    let elsewhere =
        BUILT_ELSEWHERE.map(|file| fs::read_to_string(format!("../examples/adapter/{file}")));
    let elsewhere = elsewhere.into_iter().collect::<Result<Vec<_>, _>>()?;
    println!("cargo::rerun-if-changed=../README.md");
    println!("cargo::rerun-if-changed=../docs");
    let mut all = modules(Path::new("../README.md"), &elsewhere)?;
    for entry in fs::read_dir("../docs")? {
        let page = entry?.path();
        if page.extension().is_some_and(|it| it == "md") {
            all += &modules(&page, &elsewhere)?;
        }
    }
    Ok(fs::write(PathBuf::from(std::env::var("OUT_DIR")?).join("pages.rs"), all)?)
}
