//! `explain`: what this node does with a new connection, and why.

mod answer;
mod probe;
mod question;
mod reasons;
mod simulate;

use std::io::Write;

use anyhow::Result;

use self::{question::Questions, simulate::Node};
use super::Common;

#[derive(Debug, clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    questions: Questions,

    /// Try each eligible or ejected backend from this node, with a TCP connection or a DNS query
    #[arg(long)]
    probe: bool,

    #[command(flatten)]
    common: Common,
}

pub fn run(Arguments { questions, probe, common }: &Arguments, out: &mut impl Write) -> Result<()> {
    questions.check()?;
    let reader = common.reader()?;
    let questions = questions.resolve(&reader)?;
    let node = Node::read(reader, &questions)?;
    for (place, question) in questions.iter().enumerate() {
        let mut answer = node.answer(question)?;
        if *probe {
            probe::backends(&mut answer, question.protocol)?;
        }
        common.output.print(out, &answer, |out| {
            if place > 0 {
                writeln!(out)?;
            }
            answer.print(out)
        })?;
    }
    Ok(())
}
