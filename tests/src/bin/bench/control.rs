//! What the proxies' processes cost: start-up, changes, memory and idle time.
//!
//! The proxies take turns, each with the others ended or paused, so none waits for another's work.

use std::{
    fs,
    io::{self, BufRead, BufReader},
    net::{Ipv4Addr, SocketAddr},
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use nix::{sys::signal::Signal, time::ClockId, unistd::Pid};
use tests::{Answer, Daemon, Echo, Family, Node, PATIENCE, Protocol, Proxy, SILENCE};

use crate::{
    Options, api_load,
    figures::{Figures, Measure},
    kernel,
    scene::{Contender, Part},
    stage::{PORT, Site, Stage},
};

/// A change moves the endpoints from one of these to the other.
const PORTS: [u16; 2] = [PORT + 1, PORT + 2];
const CHANGES: usize = 3;
/// Longer than kube-proxy's least time between syncs, which a lone change would not wait for.
const REST: Duration = Duration::from_millis(1500);
const LONGEST_SYNC: Duration = Duration::from_secs(30 * 60);
pub const MEBIBYTE: f64 = (1 << 20) as f64;

/// Leaves every proxy running and up to date.
pub fn measure(stage: &Stage, options: &Options, figures: &mut Figures) -> Result<()> {
    let _echoes = [PORTS[0], PORTS[1], PORT].map(|port| {
        let any = (Ipv4Addr::UNSPECIFIED, port).into();
        Echo::start(&stage.remote.pod, &port.to_string(), Protocol::Tcp, any)
    });
    let proxies: Vec<_> = stage
        .sites
        .iter()
        .filter_map(|site| Some((site, site.contender.proxy(options)?)))
        .collect();

    for start in 1..=options.starts {
        for (site, proxy) in &proxies {
            eprintln!("  starting {} ({start} of {})", site.contender.name(), options.starts);
            take_turn(stage, site, proxy, figures)?;
            if start < options.starts {
                clean_up(stage, site, proxy)?;
            } else {
                stage.node(site).with_daemon(|daemon| daemon.signal(Signal::SIGSTOP));
            }
        }
    }
    if stage.scene.has_api_server() {
        for _ in 0..CHANGES {
            figures.add(stage.scene, Measure::BareList, Contender::NoProxy, list_time(stage)?);
        }
    }

    stage.lab.apply(&stage.changing(PORT));
    for (site, _) in &proxies {
        stage.node(site).with_daemon(|daemon| daemon.signal(Signal::SIGCONT));
        first_answer(stage, site, PORT, Instant::now())?;
    }
    if stage.scene.part != Part::Compare {
        return Ok(());
    }
    let sites: Vec<_> = proxies.into_iter().map(|(site, _)| site).collect();
    watch_idle(stage, &sites, Duration::from_secs(options.idle.into()), figures)
}

fn take_turn(stage: &Stage, site: &Site, proxy: &Proxy, figures: &mut Figures) -> Result<()> {
    let node = stage.node(site);
    let mut add = |measure, value| figures.add(stage.scene, measure, site.contender, value);
    stage.lab.apply(&stage.changing(PORTS[0]));

    let meter = stage.scene.has_api_server().then(|| api_load::Meter::start(&stage.lab, node));
    let began = Instant::now();
    node.spawn(proxy);
    add(Measure::Start, first_answer(stage, site, PORTS[0], began)?);
    node.wait_until_ready();
    if let Some(meter) = meter {
        sleep(REST);
        add(Measure::ApiBytes, meter.bytes()? / 1024.0);
        add(Measure::ApiWatches, meter.renewals_an_hour());
    }

    for port in PORTS.into_iter().cycle().skip(1).take(CHANGES) {
        let service = stage.changing(port);
        sleep(REST);
        let began = Instant::now();
        stage.lab.apply(&service);
        add(Measure::Change, first_answer(stage, site, port, began)?);
    }

    let peak = peak_resident_bytes(pid(node)?)?;
    add(Measure::PeakRss, peak / MEBIBYTE);
    if proxy.is_agent() {
        add(Measure::RssAndMaps, (peak + kernel::map_bytes(node)?) / MEBIBYTE);
    }
    Ok(())
}

/// Milliseconds from `began` until a new connection reaches the endpoints on `port`.
fn first_answer(stage: &Stage, site: &Site, port: u16, began: Instant) -> Result<f64> {
    let frontend = stage.changing(port).cluster_ip(Family::V4);
    loop {
        // A fiftieth of the time so far: precise enough, and it leaves the processor to the proxy.
        let interval = (began.elapsed() / 50).max(Duration::from_millis(1));
        let next = Instant::now() + interval;
        if ask(site, frontend, interval).is_ok_and(|answer| answer.backend == port.to_string()) {
            return Ok(began.elapsed().as_secs_f64() * 1e3);
        }
        stage.node(site).with_daemon(Daemon::assert_running);
        ensure!(
            began.elapsed() < LONGEST_SYNC,
            "{} never served {frontend}",
            site.contender.name()
        );
        sleep(next.saturating_duration_since(Instant::now()));
    }
}

fn ask(site: &Site, frontend: SocketAddr, connect_timeout: Duration) -> io::Result<Answer> {
    let socket = site.client.socket(Protocol::Tcp, Family::V4);
    socket.connect_timeout(&frontend.into(), connect_timeout)?;
    socket.set_read_timeout(Some(PATIENCE))?;
    let mut line = Vec::new();
    BufReader::new(socket).read_until(b'\n', &mut line)?;
    Ok(Answer::parse(&line)?.0)
}

/// Ends a proxy and removes its dataplane, so that its next start is a cold one.
fn clean_up(stage: &Stage, site: &Site, proxy: &Proxy) -> Result<()> {
    let node = stage.node(site);
    node.kill();
    // The effect counts: kube-proxy fails on a kernel that has no IPVS to clean.
    let output = node.proxy_command(&proxy.clone().flag("--cleanup")).output()?;
    ensure!(
        ask(site, stage.changing(PORT).cluster_ip(Family::V4), SILENCE).is_err(),
        "{} still serves after --cleanup: {}",
        site.contender.name(),
        String::from_utf8_lossy(&output.stderr),
    );
    Ok(())
}

/// Milliseconds to fetch the objects and do nothing with them.
fn list_time(stage: &Stage) -> Result<f64> {
    let began = Instant::now();
    for path in ["/api/v1/services", "/apis/discovery.k8s.io/v1/endpointslices"] {
        stage.lab.api_server().request("GET", &format!("{path}?resourceVersion=0"), None)?;
    }
    Ok(began.elapsed().as_secs_f64() * 1e3)
}

fn watch_idle(stage: &Stage, sites: &[&Site], time: Duration, figures: &mut Figures) -> Result<()> {
    eprintln!("  idling for {time:?}");
    let used = || -> Result<Vec<Duration>> {
        let used = |site| Ok(ClockId::pid_cpu_clock_id(pid(stage.node(site))?)?.now()?.into());
        sites.iter().copied().map(used).collect()
    };
    sleep(REST);
    let meter = |site| api_load::Meter::start(&stage.lab, stage.node(site));
    let meters: Vec<_> = sites.iter().copied().map(meter).collect();
    let before = used()?;
    sleep(time);
    for ((site, after), before) in sites.iter().zip(used()?).zip(before) {
        let percent = 100.0 * (after - before).div_duration_f64(time);
        figures.add(stage.scene, Measure::Idle, site.contender, percent);
    }
    for (site, meter) in sites.iter().zip(meters) {
        figures.add(stage.scene, Measure::ApiOtherRequests, site.contender, meter.others_an_hour());
    }
    Ok(())
}

pub fn pid(node: &Node) -> Result<Pid> {
    node.with_daemon(Daemon::pid).with_context(|| format!("the proxy ended:\n{}", node.log()))
}

fn peak_resident_bytes(pid: Pid) -> Result<f64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
    Ok(kernel::field(&status, "VmHWM").context("the process has no VmHWM")? as f64 * 1024.0)
}
