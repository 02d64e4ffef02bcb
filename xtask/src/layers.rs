//! Holds the three crates of the product to their layers.
//!
//! A module at a crate's root may use only those that are declared before it. Further down, modules
//! with one parent may not use each other in a circle. Code under `#[cfg(test)]` is exempt.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

use proc_macro2::{Delimiter, TokenStream, TokenTree};

use crate::host;

/// A module or an item, by its names from the crate's root.
type Place = Vec<String>;

#[derive(Default)]
struct Crate {
    /// In the order of their declarations.
    modules: Vec<Place>,
    /// Each module, with a place that it names.
    uses: BTreeSet<(Place, Place)>,
}

impl Crate {
    /// `source` gives the text of a module's file.
    fn read(source: &dyn Fn(&Place) -> String) -> Self {
        let mut this = Self::default();
        this.walk(&Place::new(), source(&Place::new()).parse().unwrap(), source);
        this
    }

    fn walk(&mut self, module: &Place, tokens: TokenStream, source: &dyn Fn(&Place) -> String) {
        let tokens = Vec::from_iter(tokens);
        let mut rest = &tokens[..];
        while let [token, after @ ..] = rest {
            rest = after;
            match (token, &*word(token), after) {
                (TokenTree::Group(group), ..)
                    if group.delimiter() == Delimiter::Bracket
                        && group.to_string().replace(' ', "") == "[cfg(test)]" =>
                {
                    rest =
                        &rest[rest.iter().position(ends_item).map_or(rest.len(), |end| end + 1)..];
                }
                (TokenTree::Group(group), ..) => self.walk(module, group.stream(), source),
                (_, "mod", [name, body, after @ ..]) => {
                    let child = [module.clone(), vec![name.to_string()]].concat();
                    self.modules.push(child.clone());
                    let body = match body {
                        TokenTree::Group(inline) => inline.stream(),
                        _ => source(&child).parse().unwrap(),
                    };
                    self.walk(&child, body, source);
                    rest = after;
                }
                (_, "use", _) => rest = self.note_path(module, module.clone(), rest),
                (_, "crate", [TokenTree::Punct(_), ..]) => {
                    rest = self.note_path(module, Place::new(), rest)
                }
                (_, "super", [TokenTree::Punct(_), ..]) => {
                    rest = self.note_path(module, module[..module.len() - 1].into(), rest);
                }
                _ => {}
            }
        }
    }

    /// Follows a path, or a tree of them, from `place`. Returns the tokens after it.
    fn note_path<'a>(
        &mut self,
        module: &Place,
        mut place: Place,
        mut tokens: &'a [TokenTree],
    ) -> &'a [TokenTree] {
        while let [token, after @ ..] = tokens {
            match (token, &*word(token)) {
                (_, ":" | "self") => {}
                (_, "crate") => place.clear(),
                (_, "super") => _ = place.pop(),
                (TokenTree::Ident(_), name) => place.push(name.into()),
                (TokenTree::Group(tree), _) if tree.delimiter() == Delimiter::Brace => {
                    for branch in Vec::from_iter(tree.stream()).split(|it| word(it) == ",") {
                        self.note_path(module, place.clone(), branch);
                    }
                }
                _ => break,
            }
            tokens = after;
            let is_separator = |it: &TokenTree| word(it) == ":";
            if !is_separator(token) && !tokens.first().is_some_and(is_separator) {
                break;
            }
        }
        self.uses.insert((module.clone(), place));
        tokens
    }

    /// Where an item comes from that its module only passes on from a child.
    fn origin<'a>(&'a self, place: &'a Place) -> &'a Place {
        let Some((name, module)) = place.split_last() else { return place };
        let from_child = |(_, used): &&(Place, Place)| {
            used.len() > place.len()
                && used.last() == Some(name)
                && used.starts_with(module)
                && self.modules.contains(&used[..place.len()].to_vec())
        };
        let uses = self.uses.range((module.to_vec(), Place::new())..);
        uses.take_while(|(user, _)| user == module).find(from_child).map_or(place, |(_, used)| used)
    }

    /// For each module, the siblings that it or its descendants use.
    fn siblings_used(&self) -> BTreeMap<Place, BTreeSet<Place>> {
        let mut edges = BTreeMap::<_, BTreeSet<_>>::new();
        for (user, used) in &self.uses {
            let used = self.origin(used);
            let Some(fork) = user.iter().zip(used).position(|(a, b)| a != b) else { continue };
            if self.modules.contains(&used[..=fork].to_vec()) {
                edges.entry(user[..=fork].to_vec()).or_default().insert(used[..=fork].to_vec());
            }
        }
        edges
    }

    fn faults(&self) -> Vec<String> {
        let (edges, mut faults) = (self.siblings_used(), Vec::new());
        let rank = |module| self.modules.iter().position(|it| it == module);
        for (user, used) in
            edges.iter().flat_map(|(user, all)| all.iter().map(move |it| (user, it)))
        {
            let (mut reached, mut pending) = (BTreeSet::new(), vec![used]);
            while let Some(next) = pending.pop() {
                pending
                    .extend(edges.get(next).into_iter().flatten().filter(|&it| reached.insert(it)));
            }
            let fault = match user.len() {
                1 => (rank(used) > rank(user)).then_some("which is declared after it"),
                _ => reached.contains(user).then_some("in a circle"),
            };
            faults.extend(
                fault.map(|it| format!("{} uses {}, {it}", user.join("::"), used.join("::"))),
            );
        }
        faults
    }
}

/// Empty for a group.
fn word(token: &TokenTree) -> String {
    if let TokenTree::Group(_) = token { String::new() } else { token.to_string() }
}

fn ends_item(token: &TokenTree) -> bool {
    matches!(token, TokenTree::Group(it) if it.delimiter() == Delimiter::Brace)
        || word(token) == ";"
}

fn file_of(root: &Path, module: &Place) -> String {
    let path = root.with_file_name(module.join("/"));
    let candidates = if module.is_empty() {
        [root.into(), root.into()]
    } else {
        [path.with_extension("rs"), path.join("mod.rs")]
    };
    candidates.iter().find_map(|it| fs::read_to_string(it).ok()).expect("a module's file")
}

#[test]
fn no_module_uses_a_later_layer_or_is_part_of_a_circle() {
    let roots = ["proxy-common/src/lib.rs", "proxy-ebpf/src/main.rs", "proxy-agent/src/lib.rs"];
    let faults = roots.map(|root| {
        let read = Crate::read(&|module| file_of(&host::workspace().join(root), module));
        assert!(read.siblings_used().len() > 10, "{root} was not understood");
        read.faults()
    });
    assert!(faults.concat().is_empty(), "{faults:#?}");
}

#[test]
fn a_circle_is_found_however_it_is_written() {
    let faults = |text: &str| Crate::read(&|_| text.into()).faults().len();
    let beside_b =
        |a: &str| format!("mod p {{ pub use b::B; mod a {{ {a} }} mod b {{ use super::a; }} }}");
    for a in [
        "use super::b;",
        "use crate::{p::{self, b::B}};",
        "use super::B;",
        "fn f() { super::b::g() }",
        "mod inner { use super::super::b::*; }",
    ] {
        assert_eq!(faults(&beside_b(a)), 2, "{a}");
    }
    assert_eq!(faults(&beside_b("#[cfg(test)] mod tests { use crate::p::b; }")), 0);
    assert_eq!(faults("mod a { use super::b; } mod b {}"), 1);
}
