//! The runtime's modules point one way.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use syn::visit::Visit;

const LAYERS: [&str; 8] = [
    "sys",
    "memory",
    "descriptors",
    "process",
    "fs",
    "profiles",
    "dispatch",
    "entry",
];

type Module = Vec<String>;
type Graph = BTreeMap<Module, BTreeSet<Module>>;

/// The paths in a file that start at `crate`, without that.
#[derive(Default)]
struct Paths(BTreeSet<Module>);

impl Paths {
    fn add(&mut self, path: Module) {
        assert_ne!(
            path[0], "super",
            "this test follows only paths from `crate`"
        );
        self.0
            .extend(path.strip_prefix(&["crate".into()]).map(Vec::from));
    }

    fn add_tree(&mut self, path: &[String], tree: &syn::UseTree) {
        let with = |name: &syn::Ident| [path, &[name.to_string()]].concat();
        match tree {
            syn::UseTree::Path(it) => self.add_tree(&with(&it.ident), &it.tree),
            syn::UseTree::Group(it) => it.items.iter().for_each(|it| self.add_tree(path, it)),
            syn::UseTree::Name(it) => self.add(with(&it.ident)),
            syn::UseTree::Rename(it) => self.add(with(&it.ident)),
            syn::UseTree::Glob(_) => self.add(path.into()),
        }
    }
}

impl Visit<'_> for Paths {
    fn visit_use_tree(&mut self, tree: &syn::UseTree) {
        self.add_tree(&[], tree);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.add(
            path.segments
                .iter()
                .map(|it| it.ident.to_string())
                .collect(),
        );
    }
}

fn read(path: &Path, module: &[String], graph: &mut Graph) {
    if let Ok(text) = fs::read_to_string(path.with_extension("rs")) {
        let mut paths = Paths::default();
        paths.visit_file(&syn::parse_file(&text).unwrap());
        graph.insert(module.into(), paths.0);
    }
    for entry in fs::read_dir(path).into_iter().flatten() {
        let name = entry
            .unwrap()
            .path()
            .file_stem()
            .unwrap()
            .to_str()
            .unwrap()
            .to_owned();
        read(&path.join(&name), &[module, &[name]].concat(), graph);
    }
}

/// The modules that are in a cycle, or use one that is. A path to a folder counts for all in it.
fn in_cycles(mut graph: Graph) -> Vec<String> {
    let is_in = |path: &Module, other: &Module| path.starts_with(other) || other.starts_with(path);
    while let Some(free) = graph.keys().find(|it| {
        graph[*it].iter().all(|path| {
            graph
                .keys()
                .all(|other| other == *it || !is_in(path, other))
        })
    }) {
        graph.remove(&free.clone());
    }
    graph.keys().map(|it| it.join("::")).collect()
}

#[test]
fn no_module_is_in_a_cycle_or_uses_a_later_layer() {
    let mut graph = Graph::new();
    for layer in LAYERS {
        read(
            &Path::new(env!("CARGO_MANIFEST_DIR"))
                .join("src")
                .join(layer),
            &[layer.into()],
            &mut graph,
        );
    }
    let rank = |module: &Module| LAYERS.iter().position(|it| *it == module[0]).unwrap();
    for (module, used) in &graph {
        assert!(used.iter().all(|it| rank(it) <= rank(module)), "{module:?}");
    }
    assert_eq!(in_cycles(graph.clone()), [""; 0]);
    graph
        .get_mut(&["sys", "slot"].map(String::from)[..])
        .unwrap()
        .insert(["sys", "sync"].map(String::from).into());
    assert!(in_cycles(graph).contains(&"sys::sync".into()));
}
