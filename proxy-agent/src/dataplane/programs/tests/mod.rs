//! What can be told from the compiled programs without a kernel.

mod layouts;
mod stack;

use std::{fs, path::Path};

fn sources(path: &Path) -> String {
    match fs::read_dir(path) {
        Ok(entries) => entries.map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => fs::read_to_string(path.with_extension("rs")).unwrap(),
    }
}

#[test]
fn each_module_of_the_programs_uses_only_those_before_it() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../proxy-ebpf/src");
    let main = sources(&root.join("main"));
    let modules: Vec<_> =
        main.lines().filter_map(|line| line.strip_prefix("mod ")?.strip_suffix(';')).collect();
    let stages = ["parse", "choose", "flow", "rewrite", "deliver"];
    assert!(modules.windows(stages.len()).any(|it| it == stages), "{modules:?}");
    for (place, module) in modules.iter().enumerate() {
        for path in sources(&root.join(module)).split("crate::").skip(1) {
            let path = path.split(';').next().unwrap();
            let mut names = path.split(|c: char| !c.is_alphanumeric() && c != '_');
            let later = names.find(|name| modules[place + 1..].contains(name));
            // The wrappers of the kernel have a `socket` of their own.
            assert!(later.is_none() || path.starts_with("kernel::"), "{module} uses {later:?}");
        }
    }
}
