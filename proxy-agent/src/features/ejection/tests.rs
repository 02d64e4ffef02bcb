use proxy_common::{features::handshake::ClientDigest, service::TrafficPolicy};
use serde_json::json;

use super::*;
use crate::{
    model::fixtures::{name, object, service, slice},
    source::Event,
};

/// Ejects `order` from backends 1 to `count`, of which those up to `local` are here, and gives the sets.
fn sets_after(count: u8, local: u8, order: &[u8]) -> [String; 2] {
    let endpoint = |host| {
        let node = if host <= local { "here" } else { "there" };
        json!({"addresses": [format!("10.0.0.{host}")], "nodeName": node})
    };
    let endpoints = json!(Vec::from_iter((1..=count).map(endpoint)));
    let mut cluster = Cluster::default();
    for json in [
        service("web", "spec: {internalTrafficPolicy: Local, externalIPs: [192.0.2.9]}"),
        slice("s", "web", &format!("endpoints: {endpoints}")),
    ] {
        let (name, object) = object(&json);
        cluster.apply(Event::Updated(name, object));
    }
    let mut plan = cluster.plan(&name("web"), &Policy::example()).unwrap();
    let mut limit = Limit::of(&mut plan.ports[0]);
    order.iter().for_each(|&host| _ = limit.eject(([10, 0, 0, host], 8080).into()));
    [TrafficPolicy::Cluster, TrafficPolicy::Local].map(|set| {
        let members = plan.ports[0].endpoints.iter().filter(|it| it.state.is_in(set));
        members.map(|it| it.address.ip().to_string().replace("10.0.0.", "")).collect()
    })
}

#[test]
fn at_most_half_are_ejected_and_never_the_last_of_a_set() {
    assert_eq!(sets_after(1, 1, &[1]), ["1", "1"]);
    assert_eq!(sets_after(2, 0, &[2, 1]), ["1", ""]);
    assert_eq!(sets_after(3, 0, &[9, 3, 3, 2]), ["12", ""]);
    assert_eq!(sets_after(5, 2, &[1, 2, 3]), ["345", "2"]);
}

#[test]
fn it_takes_the_nodes_own_proof_or_clients_that_cannot_be_wrong() {
    let cause = Cause::Unanswered;
    let [dead, barred, alone] = [
        ProbeResult::Dead(cause),
        ProbeResult::Unproven { cause, is_blocked: true },
        ProbeResult::Unproven { cause, is_blocked: false },
    ];
    let by = |digest| Tally { client_digest: ClientDigest { digest }, ..Tally::default() };
    let (failed, sound) = (Tally { streak: 3, ..by(7) }, Tally { answered: 1, ..by(7) });
    let seconded = Tally { has_second_client: true, ..failed };
    for (subject, result, target, sibling, ejects) in [
        ("the node's proof", dead, Tally { streak: 1, ..failed }, by(0), true),
        ("a forged or barred client", ProbeResult::Alive, seconded, sound, false),
        ("an answer during the trial", dead, Tally { answered: 1, ..failed }, sound, false),
        ("two clients of a barred node", barred, seconded, sound, true),
        ("one client of a barred node", barred, failed, sound, false),
        ("two clients that all fail", barred, seconded, seconded, false),
        ("too short a streak", barred, Tally { streak: 2, ..seconded }, sound, false),
        ("one client that a sibling serves", alone, failed, sound, true),
        ("one client that none has served", alone, failed, Tally { answered: 1, ..by(8) }, false),
        ("a node that could not try", ProbeResult::Unknown, seconded, sound, false),
    ] {
        let verdict = result.verdict([&Tally::default(), &target], [sibling].into_iter());
        assert_eq!(verdict.is_some(), ejects, "{subject}");
    }
}

#[test]
fn udp_without_a_probe_takes_silence_beside_a_sibling_that_answers_all() {
    let at = Seconds::new;
    let by =
        |digest| Tally { client_digest: ClientDigest { digest }, is_udp: true, ..Tally::default() };
    let silent = Tally { streak: 8, last_failure: at(100), ..by(7) };
    let (many, sound) =
        (Tally { has_second_client: true, ..silent }, Tally { last_answer: at(99), ..by(7) });
    let of_others = Tally { last_answer: at(99), ..by(8) };
    for (subject, target, sibling, ejects) in [
        ("a client that the sibling serves", silent, sound, true),
        ("many clients", many, of_others, true),
        ("one client that may be barred", silent, of_others, false),
        ("one-way traffic", many, Tally { streak: 8, last_failure: at(100), ..by(7) }, false),
        ("a flood on both", many, Tally { last_failure: at(98), ..sound }, false),
        ("a burst between answers", Tally { last_answer: at(99), ..many }, sound, false),
        ("a few losses", Tally { streak: 7, ..many }, sound, false),
    ] {
        let verdict = ProbeResult::by_clients(&target).verdict([&target; 2], [sibling].into_iter());
        assert_eq!(verdict.is_some(), ejects, "{subject}");
    }
}
