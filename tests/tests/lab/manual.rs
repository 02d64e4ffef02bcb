//! The commands in the manual, for tests that run them as they are written.

const MIGRATION: &str = include_str!("../../../docs/migration.md");

pub fn scripts(page: &str) -> impl Iterator<Item = &str> {
    page.split("```sh\n").skip(1).filter_map(|rest| rest.split("```").next())
}

/// The migration guide's script that contains `part`.
pub fn migration_script(part: &str) -> &'static str {
    scripts(MIGRATION).find(|script| script.contains(part)).expect(part)
}
