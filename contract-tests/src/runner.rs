use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::Result;
use ferrybus::ErrorKind;
use libtest_mimic::{Arguments, Completion, Trial};
use parking_lot::{Condvar, Mutex};

use crate::cases::{self, Case, Company};
use crate::intercept::Defaults;
use crate::report::{self, Row, Verdict};
use crate::skips::{self, Gaps, Needs};
use crate::{Fixture, Target, Unsupported, child, rules};

/// Cases mostly wait, so more of them run at once than there are cores.
const BUSY_CASES: usize = 10;
/// The rest are for patient cases.
const THREADS: usize = 40;
/// The methods whose defaults fail.
const OPTIONAL: [&str; 6] = [
    "Adapter::dead_letters",
    "Adapter::delete_group",
    "Adapter::delete_topic",
    "Adapter::groups",
    "Subscription::bury",
    "Subscription::retry",
];

/// Runs the whole suite on one target, as the `main` of a test with `harness = false`.
pub fn run(target: Target) -> ExitCode {
    Suite::new().target(target).run()
}

/// A run over several targets.
#[derive(Default)]
#[must_use]
pub struct Suite {
    targets: Vec<Arc<Target>>,
    report: Option<PathBuf>,
}

impl Suite {
    /// A run with no targets.
    pub fn new() -> Self {
        Self::default()
    }

    /// The name of the one target that this process needs, if a case started it as a consumer.
    /// It must then start no broker.
    pub fn child_target() -> Option<String> {
        child::role().map(|(name, ..)| name)
    }

    /// Adds a target.
    pub fn target(mut self, target: Target) -> Self {
        self.targets.push(Arc::new(target));
        self
    }

    /// Whether the command line would run a case of this target, so that its broker is needed.
    pub fn needs(target: &Target) -> bool {
        let arguments = Arguments::from_args();
        let is_run = |case: Case| {
            !arguments.is_filtered_out(&Trial::test(name_of(target, &case), || Ok(())))
        };
        !arguments.list && cases_of(target).any(is_run)
    }

    /// Prints a case-by-broker table, and writes its rows to this JSON file.
    pub fn report(mut self, path: impl Into<PathBuf>) -> Self {
        self.report = Some(path.into());
        self
    }

    /// Runs what the command line selects, as `cargo test` would.
    pub fn run(self) -> ExitCode {
        let filter =
            tracing_subscriber::EnvFilter::try_from_default_env().unwrap_or_else(|_| "off".into());
        let _ = tracing_subscriber::fmt()
            .with_env_filter(filter)
            .with_writer(std::io::stderr)
            .try_init();
        let result = match child::role() {
            None => self.run_cases(),
            Some((name, url, script)) => {
                match self.targets.iter().find(|target| target.name == name) {
                    Some(target) => {
                        block_on(child::serve(target, url, script)).map(|()| ExitCode::SUCCESS)
                    }
                    None => Err(anyhow::anyhow!("no target is named {name}")),
                }
            }
        };
        result.unwrap_or_else(|error| {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        })
    }

    fn run_cases(self) -> Result<ExitCode> {
        let mut arguments = Arguments::from_args();
        arguments.test_threads.get_or_insert(THREADS);
        let (gate, results) = (Arc::new(Gate::default()), Arc::new(Mutex::new(Results::default())));
        let mut plan = Vec::new();
        for target in &self.targets {
            plan.extend(
                cases_of(target).enumerate().map(|(place, case)| (place, case, target.clone())),
            );
        }
        plan.sort_by_key(|(place, case, _)| (case.company, *place));
        spread_patient_cases(&mut plan, |(_, case, _)| case.company);
        let trials = plan.into_iter().map(|(place, case, target)| {
            let (gate, results) = (gate.clone(), results.clone());
            Trial::ignorable_test(name_of(&target, &case), move || {
                let verdict = gate.admit(case.company, &target, || judge(&target, &case));
                let reason = results.lock().add(place, &target, &case, &verdict);
                match verdict {
                    Verdict::Pass => Ok(Completion::Completed),
                    Verdict::Unsupported(..) => Ok(Completion::ignored_with(reason)),
                    Verdict::Fail(_) | Verdict::Lacks(_) => Err(reason.into()),
                }
            })
        });
        let conclusion = libtest_mimic::run(&arguments, trials.collect());
        let Results { mut rows, gaps } = std::mem::take(&mut *results.lock());
        let column = |row: &Row| self.targets.iter().position(|target| target.name == row.broker);
        rows.sort_by_key(|(place, row)| (*place, column(row)));
        if let Some(path) = self.report.filter(|_| !rows.is_empty()) {
            report::write(&path, &Vec::from_iter(rows.into_iter().map(|(_, row)| row)))?;
        }
        if !gaps.is_empty() {
            println!("{}", skips::summary(&gaps));
        }
        Ok(conclusion.exit_code())
    }
}

fn cases_of(target: &Target) -> impl Iterator<Item = Case> {
    cases::all().into_iter().chain(target.own_cases.clone())
}

fn name_of(target: &Target, case: &Case) -> String {
    format!("{}::{}::{}", target.name, case.area, case.name)
}

#[derive(Default)]
struct Results {
    /// Each with its case's place.
    rows: Vec<(usize, Row)>,
    gaps: BTreeMap<String, Gaps>,
}

impl Results {
    /// Returns the reason for the verdict.
    fn add(&mut self, place: usize, target: &Target, case: &Case, verdict: &Verdict) -> String {
        let gaps = self.gaps.entry(target.name.clone()).or_default();
        match verdict {
            Verdict::Lacks(method) => *gaps.lacked.entry(method).or_default() += 1,
            Verdict::Unsupported(_, Some(method)) => *gaps.needed.entry(method).or_default() += 1,
            Verdict::Unsupported(_, None) => gaps.ruled_out += 1,
            Verdict::Pass | Verdict::Fail(_) => {}
        }
        let row = Row::new(target, case, verdict);
        let reason = row.reason.clone();
        self.rows.extend((case.area != "native").then_some((place, row)));
        reason
    }
}

/// Puts them evenly among the first two thirds of the ordinary cases, so that all end together.
fn spread_patient_cases<T>(plan: &mut Vec<T>, company: fn(&T) -> Company) {
    let patient = Vec::from_iter(plan.extract_if(.., |case| company(case) == Company::Patient));
    let (count, ordinary) =
        (patient.len(), plan.partition_point(|case| company(case) == Company::Any));
    for (number, case) in patient.into_iter().enumerate().rev() {
        plan.insert(number * ordinary * 2 / 3 / count, case);
    }
}

fn block_on(work: impl Future<Output = Result<()>>) -> Result<()> {
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
    let result = runtime.block_on(work);
    runtime.shutdown_background();
    result
}

fn judge(target: &Target, case: &Case) -> Verdict {
    if let Some((_, reason)) = target.limits.iter().find(|(name, _)| name == case.name) {
        return Verdict::Unsupported(reason.clone(), None);
    }
    let mut target = target.clone();
    target.defaults = Defaults::default();
    let running = async {
        let (limit, defaults) = (5 * target.patience, target.defaults.clone());
        let fixture = Fixture::new(Arc::new(target)).await?;
        let result = tokio::select! {
            result = (case.run)(fixture.clone()) => result,
            error = defaults.met() => Err(error.into()),
            () = tokio::time::sleep(limit) => Err(anyhow::anyhow!("the case ran for {limit:?}")),
        };
        result.and(fixture.clean_up().await)
    };
    let Err(error) = block_on(running) else { return Verdict::Pass };
    let left_out =
        error.downcast_ref::<ferrybus::Error>().filter(|it| it.kind() == ErrorKind::Unsupported);
    if let Some(method) =
        left_out.and_then(|it| OPTIONAL.into_iter().find(|method| it.to_string().contains(method)))
    {
        Verdict::Lacks(method)
    } else if format!("{error:#}").contains("`Adapter::listen`") {
        let reason = "the adapter has no temporary subscriptions";
        Verdict::Unsupported(reason.to_owned(), Some("Adapter::listen"))
    } else if let Some(Needs(method, reason)) = error.downcast_ref() {
        Verdict::Unsupported((*reason).to_owned(), Some(method))
    } else if error.is::<Unsupported>() {
        Verdict::Unsupported(error.to_string(), None)
    } else {
        let rule = rules::of_case(case.area, case.name).map(|rule| format!("\n{rule}"));
        Verdict::Fail(format!("{error:#}{}", rule.unwrap_or_default()))
    }
}

/// Lets cases run together only with their own kind.
#[derive(Default)]
struct Gate {
    running: Mutex<Vec<(Company, String)>>,
    changed: Condvar,
}

impl Gate {
    fn admit(&self, company: Company, target: &Target, run: impl FnOnce() -> Verdict) -> Verdict {
        let entry = (company, target.name.clone());
        let clashes = |other: &(Company, String)| {
            other.0.max(Company::Patient) != company.max(Company::Patient)
                || (company == Company::OtherBrokers && *other == entry)
        };
        let must_wait = |running: &mut Vec<(Company, String)>| {
            let busy = running.iter().filter(|other| other.0 != Company::Patient).count();
            running.iter().any(clashes)
                || (company != Company::Patient && busy >= BUSY_CASES)
                || running.iter().filter(|other| other.1 == entry.1).count() >= target.cases_at_once
        };
        let mut running = self.running.lock();
        self.changed.wait_while(&mut running, must_wait);
        running.push(entry.clone());
        drop(running);
        let verdict = std::panic::catch_unwind(std::panic::AssertUnwindSafe(run));
        let mut running = self.running.lock();
        if let Some(place) = running.iter().position(|other| *other == entry) {
            running.remove(place);
        }
        self.changed.notify_all();
        verdict.unwrap_or_else(|_| Verdict::Fail("the case panicked".to_owned()))
    }
}
