//! kube-proxy's flags, from a container's command.

use k8s_openapi::api::core::v1::Container;

use super::KUBE_PROXY;
use crate::commands::install::{pods::words_of, tell};

pub fn flags(container: &Container) -> Vec<String> {
    let mut words = Vec::from_iter(words_of(container).map(|word| expand(word, container)));
    if let Some([_, script]) = words.windows(2).find(|pair| is_shell_switch(&pair[0])) {
        words = shlex::split(script).unwrap_or_default();
    }
    // The words before kube-proxy's name belong to a launcher, such as go-runner. With an entry
    // point, the name may be missing.
    let is_program =
        |word: &String| !word.starts_with('-') && word.rsplit('/').next() == Some(KUBE_PROXY);
    let first = words.iter().position(is_program).map_or(0, |place| place + 1);
    let is_shells = |word: &String| !word.starts_with('-') && word.contains(['>', '|', ';', '&']);
    let mut flags = Vec::new();
    for word in words.into_iter().skip(first).take_while(|word| !is_shells(word)) {
        if !word.contains('$') {
            flags.push(word);
            continue;
        }
        let flag = if word.starts_with('-') { word } else { flags.pop().unwrap_or_default() };
        if !flag.starts_with("--hostname-override") {
            tell(&format!("leaving out kube-proxy's {flag}, which differs from node to node"));
        }
    }
    flags
}

/// Matches the switch in `sh -c` and `bash -ec`.
fn is_shell_switch(word: &str) -> bool {
    word.strip_prefix('-')
        .is_some_and(|it| it.ends_with('c') && it.chars().all(|it| "ceux".contains(it)))
}

/// Expands `$(NAME)` as the kubelet does, for the variables whose values the pod states.
fn expand(word: &str, container: &Container) -> String {
    let stated =
        container.env.iter().flatten().filter_map(|it| Some((&it.name, it.value.as_ref()?)));
    stated.fold(word.into(), |word, (name, value)| word.replace(&format!("$({name})"), value))
}
