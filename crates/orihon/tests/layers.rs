//! Imports point down the table of modules in ARCHITECTURE.md.

use std::fs;
use std::path::{Path, PathBuf};

fn sources(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let kept = paths.filter(|path| !path.file_stem().unwrap().to_string_lossy().ends_with("tests"));
    kept.flat_map(|path| if path.is_dir() { sources(&path) } else { vec![path] }).collect()
}

#[test]
fn no_module_imports_one_above_it() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let architecture = fs::read_to_string(root.join("../../ARCHITECTURE.md")).unwrap();
    let rows = architecture.lines().skip_while(|line| !line.starts_with("| `"));
    let modules = Vec::from_iter(rows.map_while(|row| row.strip_prefix("| `")?.split('`').next()));
    let folders =
        fs::read_dir(root.join("src")).unwrap().flatten().filter(|own| own.path().is_dir());
    assert_eq!(folders.count(), modules.len(), "the table lacks a module: {modules:?}");
    for (index, module) in modules.iter().enumerate() {
        for path in sources(&root.join("src").join(module)) {
            let text = fs::read_to_string(&path).unwrap();
            let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
            for above in &modules[..index] {
                assert!(!code.contains(&format!("crate::{above}::")), "{path:?} imports `{above}`");
            }
        }
    }
}
