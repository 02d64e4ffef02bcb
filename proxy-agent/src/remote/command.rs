//! One reading command, in a process of its own.

use std::{io, path::Path, process::Stdio, time::Duration};

use anyhow::{Context, Result};
use futures::{Stream, StreamExt, stream};
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, BufReader},
    process::Command,
    sync::{Semaphore, mpsc},
    time::interval,
};

use super::Frame;

const KEEP_ALIVE: Duration = Duration::from_secs(2);

/// The commands share the agent's memory limit.
static PERMITS: Semaphore = Semaphore::const_new(8);

/// Ends the command as soon as nobody receives its frames.
pub async fn run(words: &[String], pin_dir: &Path, frames: &mpsc::Sender<Frame>) -> Result<bool> {
    let _permit =
        PERMITS.try_acquire().ok().context("too many commands run on this node; end a trace")?;
    let mut child = Command::new("/proc/self/exe")
        .args(["read-only", "--"])
        .args(words)
        .env("KUBE_EBPF_PROXY_PIN_DIR", pin_dir)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .context("cannot start the command")?;
    let (out, err) = child.stdout.take().zip(child.stderr.take()).context("it has no output")?;
    let mut output = Box::pin(stream::select(lines(out, Frame::Out), lines(err, Frame::Err)));
    let mut keep_alive = interval(KEEP_ALIVE);
    loop {
        let frame = tokio::select! {
            line = output.next() => match line {
                Some(line) => line?,
                None => return Ok(child.wait().await?.success()),
            },
            _ = keep_alive.tick() => Frame::KeepAlive,
        };
        frames.send(frame).await.ok().context("the reader has gone")?;
    }
}

fn lines(
    pipe: impl AsyncRead + Unpin,
    frame: fn(String) -> Frame,
) -> impl Stream<Item = io::Result<Frame>> {
    stream::try_unfold(BufReader::new(pipe).lines(), move |mut lines| async move {
        Ok(lines.next_line().await?.map(|line| (frame(line), lines)))
    })
}
