//! No source files of a crate import each other in a circle.
//!
//! A file imports another when it names an item that the other defines, directly or through
//! re-exports. A `mod` declaration and a `pub use` import nothing, and test modules are skipped.
//! Method calls are not followed, because that would take type inference.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use proc_macro2::{TokenStream, TokenTree};
use syn::visit::{self, Visit};
use syn::{Item, UseTree, Visibility};

/// The segments of a path. A module is known by its path from the crate's root.
type Segments = Vec<String>;

/// For each file, the files that it imports, each with the names that it takes from there.
type Imports = BTreeMap<PathBuf, BTreeMap<PathBuf, BTreeSet<String>>>;

#[derive(Default)]
struct Module {
    file: PathBuf,
    defined: BTreeSet<String>,
    /// The names that `use` brings into scope, each with the path that it stands for.
    aliases: Vec<(String, Segments)>,
    globs: Vec<Segments>,
    /// Every path in the module's code and private `use` declarations.
    mentioned: BTreeSet<Segments>,
}

impl Module {
    fn add_use(&mut self, mut path: Segments, tree: &UseTree, is_import: bool) {
        let (name, alias) = match tree {
            UseTree::Path(step) => {
                path.push(step.ident.to_string());
                return self.add_use(path, &step.tree, is_import);
            }
            UseTree::Group(group) => {
                return group.items.iter().for_each(|it| self.add_use(path.clone(), it, is_import));
            }
            UseTree::Glob(_) => return self.globs.push(path),
            UseTree::Name(name) => (&name.ident, None),
            UseTree::Rename(rename) => (&rename.ident, Some(rename.rename.to_string())),
        };
        if name != "self" {
            path.push(name.to_string());
        }
        if is_import {
            self.mentioned.insert(path.clone());
        }
        self.aliases.extend(alias.or(path.last().cloned()).map(|alias| (alias, path)));
    }

    /// Finds the paths in a macro's arguments, which `syn` leaves unparsed.
    fn add_tokens(&mut self, tokens: TokenStream) {
        let (mut path, mut colons, mut is_member) = (Segments::new(), 0, false);
        for token in tokens {
            if matches!(&token, TokenTree::Punct(it) if it.as_char() == ':') {
                colons += 1;
                continue;
            }
            if colons != 2 {
                self.mentioned.insert(std::mem::take(&mut path));
            }
            match &token {
                TokenTree::Ident(name) if !is_member => path.push(name.to_string()),
                TokenTree::Group(group) => self.add_tokens(group.stream()),
                _ => {}
            }
            (colons, is_member) = (0, matches!(token, TokenTree::Punct(it) if it.as_char() == '.'));
        }
        self.mentioned.insert(path);
    }
}

impl Visit<'_> for Module {
    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.add_use(Segments::new(), &item.tree, matches!(item.vis, Visibility::Inherited));
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.mentioned.insert(path.segments.iter().map(|it| it.ident.to_string()).collect());
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        self.visit_path(&call.path);
        self.add_tokens(call.tokens.clone());
    }
}

fn defined_name(item: &Item) -> Option<&syn::Ident> {
    match item {
        Item::Const(it) => Some(&it.ident),
        Item::Enum(it) => Some(&it.ident),
        Item::Fn(it) => Some(&it.sig.ident),
        Item::Macro(it) => it.ident.as_ref(),
        Item::Static(it) => Some(&it.ident),
        Item::Struct(it) => Some(&it.ident),
        Item::Trait(it) => Some(&it.ident),
        Item::Type(it) => Some(&it.ident),
        Item::Union(it) => Some(&it.ident),
        _ => None,
    }
}

fn is_test_only(module: &syn::ItemMod) -> bool {
    let lists = module.attrs.iter().filter_map(|it| it.meta.require_list().ok());
    let mut conditions = lists.filter(|it| it.path.is_ident("cfg")).map(|it| it.tokens.to_string());
    conditions.any(|it| it == "test" || it.replace(' ', "").starts_with("all(test,"))
}

/// What a path stands for. One name can be both a module and a function.
enum Target<'a> {
    Module(Segments),
    Item { file: &'a Path, name: &'a str },
}

#[derive(Default)]
struct Crate {
    modules: BTreeMap<Segments, Module>,
}

impl Crate {
    fn add_file(&mut self, path: Segments, file: &Path, folder: &Path) {
        let unreadable = |why: String| -> ! { panic!("cannot read {}: {why}", file.display()) };
        let text = fs::read_to_string(file).unwrap_or_else(|it| unreadable(it.to_string()));
        let parsed = syn::parse_file(&text).unwrap_or_else(|it| unreadable(it.to_string()));
        self.add_module(path, file, folder, &parsed.items);
    }

    /// Adds a module and its children, whose files are in `folder`.
    fn add_module(&mut self, path: Segments, file: &Path, folder: &Path, items: &[Item]) {
        let mut module = Module { file: file.to_owned(), ..Module::default() };
        for item in items {
            let Item::Mod(child) = item else {
                module.defined.extend(defined_name(item).map(ToString::to_string));
                module.visit_item(item);
                continue;
            };
            if is_test_only(child) {
                continue;
            }
            let name = child.ident.to_string();
            let (folder, path) = (folder.join(&name), [path.clone(), vec![name]].concat());
            let flat = folder.with_extension("rs");
            match &child.content {
                Some((_, items)) => self.add_module(path, file, &folder, items),
                None if flat.exists() => self.add_file(path, &flat, &folder),
                None => self.add_file(path, &folder.join("mod.rs"), &folder),
            }
        }
        self.modules.insert(path, module);
    }

    /// Resolves `path` as the module `from` sees it. A path into another crate has no target.
    fn resolve<'a>(
        &'a self,
        from: &Segments,
        path: &[String],
        open: &mut Vec<(Segments, String)>,
    ) -> Vec<Target<'a>> {
        let Some((name, rest)) = path.split_first() else {
            return vec![Target::Module(from.clone())];
        };
        let mut targets = self.look_up(from, name, open);
        if !rest.is_empty() && targets.iter().any(|it| matches!(it, Target::Module(_))) {
            targets.retain(|it| matches!(it, Target::Module(_)));
        }
        let follow = |target| match target {
            Target::Module(module) => self.resolve(&module, rest, open),
            item => vec![item],
        };
        targets.into_iter().flat_map(follow).collect()
    }

    /// `open` holds the look-ups under way, because globs and aliases can lead back to them.
    fn look_up<'a>(
        &'a self,
        from: &Segments,
        name: &str,
        open: &mut Vec<(Segments, String)>,
    ) -> Vec<Target<'a>> {
        match name {
            "crate" => return vec![Target::Module(Segments::new())],
            "self" => return vec![Target::Module(from.clone())],
            "super" => return vec![Target::Module(from[..from.len() - 1].to_vec())],
            _ if open.iter().any(|it| it.0 == *from && it.1 == name) => return Vec::new(),
            _ => open.push((from.clone(), name.to_owned())),
        }
        let (module, child) = (&self.modules[from], [from.clone(), vec![name.into()]].concat());
        let item = module.defined.get(name).map(|name| Target::Item { file: &module.file, name });
        let mut targets = Vec::from_iter(item);
        if self.modules.contains_key(&child) {
            targets.push(Target::Module(child));
        }
        for (_, path) in module.aliases.iter().filter(|(alias, _)| alias == name) {
            match path.split_first() {
                // In `use connect::connect`, the first segment is the child module.
                Some((first, rest)) if first == name => {
                    let child = [from.clone(), vec![name.into()]].concat();
                    if self.modules.contains_key(&child) {
                        targets.extend(self.resolve(&child, rest, open));
                    }
                }
                _ => targets.extend(self.resolve(from, path, open)),
            }
        }
        if targets.is_empty() {
            for glob in &module.globs {
                for source in self.resolve(from, glob, open) {
                    if let Target::Module(source) = source {
                        targets.extend(self.look_up(&source, name, open));
                    }
                }
            }
        }
        open.pop();
        targets
    }

    fn imports(&self) -> Imports {
        let mut imports = Imports::new();
        for (from, module) in &self.modules {
            for path in &module.mentioned {
                for target in self.resolve(from, path, &mut Vec::new()) {
                    if let Target::Item { file, name } = target
                        && file != module.file
                    {
                        let imported = imports.entry(module.file.clone()).or_default();
                        imported.entry(file.to_owned()).or_default().insert(name.to_owned());
                    }
                }
            }
        }
        imports
    }
}

fn reachable<'a>(imports: &'a Imports, start: &'a Path) -> BTreeSet<&'a Path> {
    let (mut reached, mut next) = (BTreeSet::new(), vec![start]);
    while let Some(file) = next.pop() {
        let imported = imports.get(file).into_iter().flat_map(BTreeMap::keys);
        next.extend(imported.map(PathBuf::as_path).filter(|it| reached.insert(*it)));
    }
    reached
}

/// Returns each set of files under `src` that import each other, as one line for each import.
fn cycles(src: &Path) -> BTreeSet<Vec<String>> {
    let roots = ["lib.rs", "main.rs"].map(|name| src.join(name));
    assert!(roots.iter().any(|it| it.exists()), "{} has no crate root", src.display());
    let short = |file: &Path| file.strip_prefix(src).unwrap_or(file).display().to_string();
    let mut cycles = BTreeSet::new();
    for root in roots.iter().filter(|it| it.exists()) {
        let mut modules = Crate::default();
        modules.add_file(Segments::new(), root, src);
        let imports = modules.imports();
        for start in imports.keys() {
            let mut members = reachable(&imports, start);
            members.retain(|file| reachable(&imports, file).contains(start.as_path()));
            let mut lines = Vec::new();
            for from in &members {
                for (to, names) in imports[*from].iter().filter(|it| members.contains(&**it.0)) {
                    let names = Vec::from_iter(names.iter().cloned()).join(", ");
                    lines.push(format!("{} -> {} ({names})", short(from), short(to)));
                }
            }
            if !lines.is_empty() {
                cycles.insert(lines);
            }
        }
    }
    cycles
}

fn source_folders(folder: &Path) -> Vec<PathBuf> {
    if folder.ends_with("src") {
        return vec![folder.to_owned()];
    }
    let entries = fs::read_dir(folder).expect("a readable folder");
    let paths = entries.map(|entry| entry.expect("a readable entry").path());
    let folders =
        paths.filter(|it| it.is_dir() && !it.ends_with("tests") && !it.ends_with("target"));
    folders.flat_map(|it| source_folders(&it)).collect()
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    let crates = Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("the crates folder");
    let folders = source_folders(crates);
    assert!(folders.contains(&crates.join("adapters/kafka/src")), "only found {folders:?}");
    let mut report = String::new();
    for src in folders {
        for cycle in cycles(&src) {
            report += &format!("\nIn {}:\n  {}\n", src.display(), cycle.join("\n  "));
        }
    }
    assert!(report.is_empty(), "Move what these files share to a file below them.\n{report}");
}

fn cycles_among(files: &[(&str, &str)]) -> Vec<Vec<String>> {
    let src = tempfile::tempdir().expect("a temporary folder");
    for (name, text) in files {
        let file = src.path().join(name);
        fs::create_dir_all(file.parent().expect("a folder")).expect("a writable folder");
        fs::write(file, text).expect("a writable file");
    }
    Vec::from_iter(cycles(src.path()))
}

#[test]
fn a_planted_cycle_is_found_however_the_import_is_written() {
    for import in [
        "use crate::a::A;",
        "use super::{a::{A as Other}};",
        "use crate::Exported;",
        "use crate::a::*; fn f(_: A) {}",
        "use crate::a::{self}; fn f() { a::A::new(); }",
        "pub use crate::a::A; fn f(_: A) {}",
        "fn f() { use crate::a::A; }",
        "fn f() -> Vec<crate::a::A> {}",
        "fn f() { println!(\"{:?}\", (1, crate::a::A)); }",
        "mod inline { use super::super::a::A; }",
    ] {
        let found = cycles_among(&[
            ("lib.rs", "mod a; mod b; pub use a::A as Exported;"),
            ("a.rs", "pub struct A(crate::b::B);"),
            ("b/mod.rs", "mod c; pub use c::B;"),
            ("b/c.rs", &format!("pub struct B; {}", import.replacen("super", "super::super", 1))),
        ]);
        assert_eq!(found, [["a.rs -> b/c.rs (B)", "b/c.rs -> a.rs (A)"]], "{import}");
    }
}

#[test]
fn a_cycle_through_the_crate_root_and_several_files_is_found() {
    let found = cycles_among(&[
        ("lib.rs", "mod a; mod b; pub use b::b; pub struct Adapter; fn open() { a::a() }"),
        ("a.rs", "pub fn a() { crate::b() }"),
        ("b.rs", "pub fn b(_: crate::Adapter) {}"),
    ]);
    assert_eq!(found, [["a.rs -> b.rs (b)", "b.rs -> lib.rs (Adapter)", "lib.rs -> a.rs (a)"]]);
}

#[test]
fn declarations_re_exports_and_test_modules_are_no_imports() {
    let found = cycles_among(&[
        ("lib.rs", "mod a; mod b; pub use a::A; pub struct Shared;"),
        ("a.rs", "pub struct A(crate::Shared, crate::b::B);"),
        ("b.rs", "pub struct B; #[cfg(test)] mod tests { use crate::A; }"),
    ]);
    assert!(found.is_empty(), "{found:?}");
}
