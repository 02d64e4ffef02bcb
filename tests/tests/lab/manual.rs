//! The commands in the manual, for tests that run them as they are written.

pub const INSTALL: &str = include_str!("../../../docs/install.md");
pub const MIGRATION: &str = include_str!("../../../docs/migration.md");
pub const TROUBLESHOOTING: &str = include_str!("../../../docs/troubleshooting.md");

pub fn scripts(page: &str) -> impl Iterator<Item = &str> {
    page.split("```sh\n").skip(1).filter_map(|rest| rest.split("```").next())
}

/// The one script of a page that contains `part`.
#[track_caller]
pub fn script(page: &'static str, part: &str) -> &'static str {
    let found = Vec::from_iter(scripts(page).filter(|script| script.contains(part)));
    assert_eq!(found.len(), 1, "the scripts with {part:?}");
    found[0]
}

/// The tests pick each script by a part of it, which must then be in their source.
#[test]
fn every_script_of_the_guides_has_a_test() {
    let sources = [
        include_str!("install/helm.rs"),
        include_str!("install/installer.rs"),
        include_str!("install/migrate.rs"),
        include_str!("migration.rs"),
    ]
    .concat();
    for (page, name) in [(INSTALL, "INSTALL"), (MIGRATION, "MIGRATION")] {
        let lead = format!("({name}, \"");
        let parts = sources.split(&lead).skip(1).filter_map(|rest| rest.split('"').next());
        let run = Vec::from_iter(parts.map(|part| script(page, &part.replace("\\n", "\n"))));
        scripts(page).for_each(|script| assert!(run.contains(&script), "no test runs:\n{script}"));
    }
}
