//! Running other programs, and telling the user about it.

use std::{
    env,
    ffi::{OsStr, OsString},
    fmt::Display,
    io::{BufRead, BufReader, Read},
    process::{Command, Stdio},
    time::Instant,
};

use anyhow::{Context, Result, ensure};

use crate::{host, panics::Panics};

/// Announces a piece of work, and how long it took if that was long.
pub fn step<T>(title: impl Display, work: impl FnOnce() -> Result<T>) -> Result<T> {
    eprintln!("==> {title}");
    let start = Instant::now();
    let result = work();
    if let seconds @ 5.. = start.elapsed().as_secs() {
        eprintln!("<== {title}: {seconds} s");
    }
    result
}

/// A command that sees the tools which set-up has installed.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.env("PATH", host::search_path());
    command
}

/// `None` if the caller is root already.
pub fn through_sudo(original: &Command) -> Result<Option<Command>> {
    if host::is_root() {
        return Ok(None);
    }
    ensure!(host::find("sudo").is_some(), "{} needs root: install sudo", name(original));
    let mut sudo = command("sudo");
    sudo.args(original.words());
    Ok(Some(sudo))
}

/// A program's output, line by line as it comes.
pub fn lines(output: impl Read) -> impl Iterator<Item = String> {
    let lines = BufReader::new(output).split(b'\n').map_while(Result::ok);
    lines.map(|line| String::from_utf8_lossy(&line).trim_end().into())
}

pub trait Run {
    /// Runs to the end, which must be a success.
    fn run(&mut self) -> Result<()>;
    /// Like `run`, and returns the standard output.
    fn read(&mut self) -> Result<String>;
    /// Like `run`, through sudo unless the caller is root.
    fn run_as_root(&mut self) -> Result<()>;
    /// Like `run`, for a test harness. The error repeats the messages of the failed tests.
    fn run_tests(&mut self) -> Result<()>;
    /// The same command as one for `env`, to carry its variables through sudo or a shell.
    fn words(&self) -> Vec<OsString>;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        let status = self.status().with_context(|| format!("cannot run {}", name(self)))?;
        ensure!(status.success(), "{} failed ({status})", name(self));
        Ok(())
    }

    fn read(&mut self) -> Result<String> {
        let output = self.stderr(Stdio::inherit()).output();
        let output = output.with_context(|| format!("cannot run {}", name(self)))?;
        ensure!(output.status.success(), "{} failed ({})", name(self), output.status);
        Ok(String::from_utf8(output.stdout)?)
    }

    fn run_as_root(&mut self) -> Result<()> {
        through_sudo(self)?.as_mut().unwrap_or(self).run()
    }

    fn run_tests(&mut self) -> Result<()> {
        let harness = self.stdout(Stdio::piped()).spawn();
        let mut harness = harness.with_context(|| format!("cannot run {}", name(self)))?;
        let mut panics = Panics::default();
        for line in lines(harness.stdout.take().context("the tests have no output")?) {
            println!("{line}");
            panics.note(&line);
        }
        let status = harness.wait()?;
        ensure!(status.success(), "{} failed ({status}){panics}", name(self));
        Ok(())
    }

    fn words(&self) -> Vec<OsString> {
        let mut words = vec![OsString::from("env")];
        if let Some(folder) = self.get_current_dir() {
            words.extend(["-C".into(), folder.into()]);
        }
        let inherited: Vec<_> = env::vars_os().filter(|(name, _)| is_ours(name)).collect();
        let variables = (inherited.iter().map(|(name, value)| (&**name, &**value)))
            .chain(self.get_envs().filter_map(|(name, value)| Some((name, value?))));
        words.extend(variables.map(|(name, value)| [name, value].join(OsStr::new("="))));
        words.push(self.get_program().into());
        words.extend(self.get_args().map(OsString::from));
        words
    }
}

/// Whether a variable of the caller's steers the tests or the agent.
fn is_ours(variable: &OsStr) -> bool {
    let prefixes = ["FUZZ_", "KUBE_EBPF_PROXY_", "LAB_", "PROPTEST_", "RUST_"];
    prefixes.iter().any(|prefix| variable.as_encoded_bytes().starts_with(prefix.as_bytes()))
}

fn name(command: &Command) -> String {
    format!("`{}`", command.get_program().display())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_carry_the_folder_and_the_variables() {
        let mut original = command("sh");
        original.args(["-c", "echo $GREETING; pwd"]).env("GREETING", "a=b 'c'").current_dir("/usr");
        let words = original.words();
        assert_eq!(command(&words[0]).args(&words[1..]).read().unwrap(), "a=b 'c'\n/usr\n");
    }
}
