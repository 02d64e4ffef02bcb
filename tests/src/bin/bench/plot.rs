//! Bar charts in SVG.

use crate::{
    figures::{Figure, Figures, Measure, rounded},
    scene::{Contender, Part},
};

const WIDTH: f64 = 720.0;
const LABELS: f64 = 160.0;
const LONGEST_BAR: f64 = 490.0;
const ROW: f64 = 20.0;

/// A group of bars for each size at which the proxies are compared, all on one scale from zero.
/// A line across each bar's end spans the quartiles.
pub fn bars(figures: &Figures, measure: Measure) -> String {
    let is_shown =
        |figure: &&Figure| figure.measure == measure && figure.scene.part == Part::Compare;
    let shown: Vec<_> = figures.all.iter().filter(is_shown).collect();
    let scale = LONGEST_BAR / shown.iter().map(|figure| figure.quartiles()[1]).fold(0.0, f64::max);

    let mut y = 1.2 * ROW;
    let mut body = heading(y, &format!("{measure}, {} (less is better)", measure.unit()));
    for group in shown.chunk_by(|one, next| one.scene == next.scene) {
        y += 1.5 * ROW;
        body += &heading(y, &group[0].scene.to_string());
        for figure in group {
            y += ROW;
            body += &bar(figure, y, scale);
        }
    }
    let height = y + ROW;
    format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" font-family="sans-serif" font-size="13">
<rect width="100%" height="100%" fill="white"/>
{body}</svg>
"#
    )
}

fn heading(y: f64, text: &str) -> String {
    format!("<text x=\"10\" y=\"{y}\" font-weight=\"bold\">{text}</text>\n")
}

fn bar(figure: &Figure, y: f64, scale: f64) -> String {
    let colour = match figure.contender {
        Contender::NoProxy => "#999999",
        Contender::Iptables => "#d55e00",
        Contender::Nftables => "#e69f00",
        Contender::Agent => "#0072b2",
        Contender::AgentNoOffload | Contender::AgentNoCounting => "#cc79a7",
        Contender::AgentFastPath => "#56b4e9",
        Contender::Baseline => "#009e73",
        Contender::BaselineFastPath => "#7fceb9",
        Contender::AgentLeastConnections
        | Contender::AgentFlowLog
        | Contender::Ipvs
        | Contender::AgentDsr
        | Contender::AgentXdp
        | Contender::AgentXdpDsr
        | Contender::AgentXdpDsrMaglev
        | Contender::BareXdp
        | Contender::BareTc => "#000000",
    };
    let (name, value) = (figure.contender.name(), rounded(figure.median()));
    let [low, high] = figure.quartiles().map(|value| LABELS + value * scale);
    let length = figure.median() * scale;
    format!(
        r#"<g transform="translate(0 {y})">
<text x="{LABELS}" dx="-6" text-anchor="end">{name}</text>
<rect x="{LABELS}" y="-12" width="{length:.1}" height="15" fill="{colour}"/>
<path d="M{low:.1} -4.5H{high:.1}" stroke="black"/>
<text x="{high:.1}" dx="6">{value}</text>
</g>
"#
    )
}
