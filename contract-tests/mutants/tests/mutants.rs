//! Each mutant's case must pass with no bug, and with the bug fail and name a rule.
//!
//! `FERRYBUS_MUTANT_RUNS=10` runs each ten times, with the bug and without.

use std::collections::{BTreeMap, BTreeSet};
use std::process::{Command, ExitCode, Output};
use std::sync::{Arc, LazyLock, Once};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ferrybus_contract_tests::{RULES, Suite, Target};
use ferrybus_mutants::{MUTANTS, Mutant};
use ferrybus_test_servers::TestBroker;
use libtest_mimic::{Arguments, Trial};
use parking_lot::Mutex;

include!(concat!(env!("OUT_DIR"), "/modules.rs"));

/// Holds the mutant's name, or nothing, in a process that runs one case.
const MUTANT: &str = "FERRYBUS_MUTANT";
const PORT: &str = "FERRYBUS_MUTANT_PORT";
const SERVER: &str = "FERRYBUS_MUTANT_SERVER";
const REACHED: &str = "the planted code ran";
const RESTART: &str = "work_resumes_after_a_broker_restart";
/// These check how late something is, so they run with little beside them.
const TIMED: [&str; 2] =
    ["retries_back_off_and_come_on_time", "a_short_delay_never_waits_behind_a_long_one"];
/// How many run at once: most only wait, and the timed ones come after them.
const AT_ONCE: [usize; 2] = [32, 8];

fn is_planted(name: &str) -> bool {
    static PLANTED: LazyLock<String> = LazyLock::new(|| std::env::var(MUTANT).unwrap_or_default());
    static SAID: Once = Once::new();
    (*PLANTED == name).then(|| SAID.call_once(|| eprintln!("{REACHED}"))).is_some()
}

fn run_suite() -> Result<ExitCode> {
    let target = |url: &str| Target::new("nats", url, async |url| nats::Nats::connect(&url).await);
    if Suite::child_target().is_some() {
        return Ok(ferrybus_contract_tests::run(target("")));
    }
    let broker = Arc::new(TestBroker::native(&std::env::var(SERVER)?)?);
    let (mut listen, upstream, url) = broker.proxy()?;
    let port = std::env::var(PORT)?;
    let url = url.replace(&listen.port().to_string(), &port);
    listen.set_port(port.parse()?);
    let target = target(&broker.url).hasty_options("lease=5s").proxy(listen, upstream, &url);
    let (target, same) = (target.patience(Duration::from_secs(35)), broker.clone());
    Ok(ferrybus_contract_tests::run(target.restart(move || broker.kill(), move || same.restart())))
}

/// Runs cases, each in a process with a port of its own.
struct Runner {
    broker: TestBroker,
    /// For the case that kills its server.
    victim: Mutex<TestBroker>,
    /// Each case's whole name.
    names: Vec<String>,
}

impl Runner {
    fn start() -> Result<Self> {
        let (broker, victim) =
            (TestBroker::native("nats-spare")?, TestBroker::native("nats-victim")?);
        let mut runner = Self { broker, victim: victim.into(), names: Vec::new() };
        let list = String::from_utf8(runner.output("", &["--list"])?.stdout)?;
        runner
            .names
            .extend(list.lines().filter_map(|it| it.strip_suffix(": test")).map(Into::into));
        Ok(runner)
    }

    fn output(&self, mutant: &str, arguments: &[&str]) -> Result<Output> {
        let victim = arguments.iter().any(|it| it.ends_with(RESTART)).then(|| self.victim.lock());
        let server = &victim.as_deref().unwrap_or(&self.broker).name;
        let port = self.broker.proxy()?.0.port().to_string();
        Ok(Command::new(std::env::current_exe()?)
            .args(arguments)
            .env(MUTANT, mutant)
            .env(SERVER, server)
            .env(PORT, port)
            .output()?)
    }

    fn run(&self, mutant: &str, case: &str) -> Result<String> {
        let name = self.names.iter().find(|name| name.ends_with(&format!("::{case}")));
        let output = self.output(mutant, &["--exact", name.context("no case has that name")?])?;
        Ok(String::from_utf8([output.stdout, output.stderr].concat())?)
    }

    fn check_control(&self, case: &str) -> Result<()> {
        let report = self.run("", case)?;
        ensure!(report.contains("ok. 1 passed"), "it does not pass even with no bug:\n{report}");
        Ok(())
    }

    /// Returns the rule that the failure names.
    fn catch(&self, mutant: &Mutant) -> Result<&'static str> {
        let report = self.run(mutant.name, mutant.case)?;
        ensure!(report.contains(REACHED), "the case never reached the bug:\n{report}");
        let rule = RULES.iter().find(|rule| report.contains(&format!("rule {}:", rule.name)));
        Ok(rule.with_context(|| format!("{} missed the bug:\n{report}", mutant.case))?.name)
    }
}

type Check = Box<dyn FnOnce(&Runner) -> Result<()> + Send>;

/// For each rule, the mutants that were caught breaking it.
type Caught = BTreeMap<&'static str, BTreeSet<&'static str>>;

fn rules_page(caught: &Caught) -> Result<String> {
    let mut page = include_str!("preface.md").to_owned();
    for rule in RULES {
        let mutants =
            caught.get(rule.name).with_context(|| format!("no mutant breaks {}", rule.name))?;
        let mutants = Vec::from_iter(mutants.iter().map(|name| name.replace('_', " "))).join("; ");
        page += &format!("| `{}` | {} | {} | {mutants} |\n", rule.name, rule.method, rule.text);
    }
    Ok(page)
}

/// It only checks the page, unless `just mutants` runs it.
fn publish(page: String) -> Result<()> {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/adapter-rules.md");
    if std::env::var_os("FERRYBUS_WRITE_PAGES").is_some() {
        std::fs::write(path, &page)?;
    }
    ensure!(
        std::fs::read_to_string(path)? == page,
        "docs/adapter-rules.md is out of date; run `just mutants`"
    );
    Ok(())
}

fn main() -> Result<ExitCode> {
    if std::env::var_os(MUTANT).is_some() {
        return run_suite();
    }
    let runs: usize = std::env::var("FERRYBUS_MUTANT_RUNS").map_or(Ok(1), |it| it.parse())?;
    let (mut arguments, caught) = (Arguments::from_args(), Arc::new(Mutex::new(Caught::new())));
    let runner = Arc::new(LazyLock::new(|| Runner::start().map_err(|error| format!("{error:#}"))));
    let mut trials = AT_ONCE.map(|_| Vec::new());
    let mut add = |name: String, case: &str, check: Check| {
        let runner = runner.clone();
        let trial = Trial::test(name, move || {
            Ok(check((**runner).as_ref()?).map_err(|it| format!("{it:#}"))?)
        });
        // They start servers, so they run only with `--include-ignored`.
        trials[usize::from(TIMED.contains(&case))].push(trial.with_ignored_flag(true));
    };
    for run in 1..=runs {
        for case in BTreeSet::from_iter(MUTANTS.iter().map(|mutant| mutant.case)) {
            add(
                format!("with_no_bug::{case}::{run}"),
                case,
                Box::new(move |it| it.check_control(case)),
            );
        }
        for mutant in MUTANTS {
            let caught = caught.clone();
            let check = move |runner: &Runner| {
                let rule = runner.catch(mutant)?;
                caught.lock().entry(rule).or_default().insert(mutant.name);
                Ok(())
            };
            add(format!("caught::{}::{run}", mutant.name), mutant.case, Box::new(check));
        }
    }
    let (mut has_failed, mut is_whole) = (false, !arguments.list);
    for (trials, threads) in trials.into_iter().zip(AT_ONCE) {
        arguments.test_threads = Some(threads);
        let conclusion = libtest_mimic::run(&arguments, trials);
        has_failed |= conclusion.has_failed();
        is_whole &= conclusion.num_ignored + conclusion.num_filtered_out == 0;
    }
    if !has_failed && is_whole {
        publish(rules_page(&caught.lock())?)?;
    }
    Ok(if has_failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}
