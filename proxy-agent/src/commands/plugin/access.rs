//! The two ways to an agent: `kubectl exec`, and the listener of the read-only role.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    process::{Child, Stdio},
    sync::{Arc, Mutex, PoisonError, mpsc},
    thread,
};

use anyhow::{Context, Result};

use super::kubectl::{Agent, Kubectl, MISSING};
use crate::{
    commands::install::AGENT,
    remote::{self, AUDIENCE, Frame, READER, Request},
};

pub struct Access<'a> {
    kubectl: &'a Kubectl,
    /// Without the reader's token, commands go by `exec`.
    token: Option<String>,
}

/// A command that runs on a node. Dropping it hangs up.
pub struct Session(Arc<Mutex<Child>>);

impl<'a> Access<'a> {
    pub fn choose(kubectl: &'a Kubectl, namespace: &str) -> Result<Self> {
        let namespace = &format!("--namespace={namespace}");
        if kubectl
            .text(&["auth", "can-i", "create", "pods", "--subresource=exec", namespace])
            .is_ok()
        {
            return Ok(Self { kubectl, token: None });
        }
        let audience = &format!("--audience={AUDIENCE}");
        let token =
            kubectl.text(&["create", "token", READER, audience, "--duration=10m", namespace]);
        if let Err(error) = &token {
            writeln!(io::stderr(), "This takes the right to exec, or the role {READER}: {error}")?;
        }
        Ok(Self { kubectl, token: token.ok().map(|it| it.trim().into()) })
    }

    /// Sends the command's frames with `place`. The last is always an end.
    pub fn start(
        &self,
        Agent { node, namespace, pod }: &Agent,
        (flags, words): (&[&str], &[&str]),
        (place, frames): (usize, mpsc::SyncSender<(usize, Frame)>),
    ) -> Result<Session> {
        let proxy = remote::proxy_name();
        let path = format!("/api/v1/namespaces/{namespace}/services/{proxy}/proxy{}", remote::PATH);
        let way = match self.token {
            Some(_) => [&["create", "--raw", &path, "--filename=-"], flags].concat(),
            None => {
                [&["exec", "--quiet", "-n", namespace, pod], flags, &["--", AGENT], words].concat()
            }
        };
        let mut command = self.kubectl.command(&way);
        let stdin = if self.token.is_some() { Stdio::piped() } else { Stdio::inherit() };
        command.stdin(stdin).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().context(MISSING)?;
        if let Some((token, stdin)) = self.token.clone().zip(child.stdin.take()) {
            let words = words.iter().map(|&word| word.into()).collect();
            // If kubectl has failed already, its own message follows.
            let _ = serde_json::to_writer(
                stdin,
                &Request { token, node: node.clone(), words, is_forwarded: false },
            );
        }
        let (out, err) = child.stdout.take().zip(child.stderr.take()).context(MISSING)?;
        let (child, is_framed) = (Arc::new(Mutex::new(child)), self.token.is_some());
        let session = Session(child.clone());
        thread::Builder::new().spawn(move || {
            let (send, mut succeeded) = (|frame| frames.send((place, frame)), !is_framed);
            thread::scope(|scope| {
                scope.spawn(|| lines(err).try_for_each(|line| send(Frame::Err(line))));
                lines(out).try_for_each(|line| {
                    match is_framed.then(|| serde_json::from_str(&line)) {
                        None => send(Frame::Out(line)),
                        Some(Ok(Frame::End { succeeded: it })) => {
                            succeeded = it;
                            Ok(())
                        }
                        Some(frame) => send(frame.unwrap_or(Frame::Err(line))),
                    }
                })
            })?;
            let status = child.lock().unwrap_or_else(PoisonError::into_inner).wait();
            send(Frame::End { succeeded: succeeded && status.is_ok_and(|it| it.success()) })
        })?;
        Ok(session)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let _ = self.0.lock().unwrap_or_else(PoisonError::into_inner).kill();
    }
}

fn lines(pipe: impl Read) -> impl Iterator<Item = String> {
    BufReader::new(pipe).lines().map_while(Result::ok)
}
