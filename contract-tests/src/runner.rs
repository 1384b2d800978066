use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use anyhow::Result;
use libtest_mimic::{Arguments, Completion, Trial};

use crate::cases::{self, Case, Company};
use crate::fixture::Unsupported;
use crate::report::{self, Row, Verdict};
use crate::{Fixture, Target, child};

/// Cases mostly wait, so more of them run at once than there are cores.
const BUSY_CASES: usize = 10;
/// The rest are for patient cases.
const THREADS: usize = 40;

/// Runs the whole suite on one target, as the `main` of a test with `harness = false`.
pub fn run(target: Target) -> ExitCode {
    Suite::new().target(target).run()
}

/// A run over several targets.
#[derive(Default)]
#[must_use]
pub struct Suite {
    targets: Vec<Arc<Target>>,
    trials: Vec<Trial>,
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

    /// Adds other tests to the same run.
    #[doc(hidden)]
    pub fn trials(mut self, trials: impl IntoIterator<Item = Trial>) -> Self {
        self.trials.extend(trials);
        self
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

    fn run_cases(mut self) -> Result<ExitCode> {
        let mut arguments = Arguments::from_args();
        arguments.test_threads.get_or_insert(THREADS);
        let (gate, rows) = (Arc::new(Gate::default()), Arc::new(Mutex::new(Vec::new())));
        let mut plan = Vec::new();
        for target in &self.targets {
            for (place, case) in
                cases::all().into_iter().chain(target.own_cases.clone()).enumerate()
            {
                plan.push((place, case, target.clone()));
            }
        }
        plan.sort_by_key(|(place, case, _)| (case.company, *place));
        spread_patient_cases(&mut plan, |(_, case, _)| case.company);
        for (place, case, target) in plan {
            let (gate, rows) = (gate.clone(), rows.clone());
            self.trials.push(Trial::ignorable_test(
                format!("{}::{}::{}", target.name, case.area, case.name),
                move || {
                    let verdict = gate.admit(case.company, &target.name, || judge(&target, &case));
                    if case.area != "native" {
                        rows.lock()
                            .unwrap_or_else(PoisonError::into_inner)
                            .push((place, Row::new(&target, &case, &verdict)));
                    }
                    match verdict {
                        Verdict::Pass => Ok(Completion::Completed),
                        Verdict::Unsupported(reason) => Ok(Completion::ignored_with(reason)),
                        Verdict::Fail(reason) => Err(reason.into()),
                    }
                },
            ));
        }
        let conclusion = libtest_mimic::run(&arguments, self.trials);
        let mut rows = std::mem::take(&mut *rows.lock().unwrap_or_else(PoisonError::into_inner));
        let column = |row: &Row| self.targets.iter().position(|target| target.name == row.broker);
        rows.sort_by_key(|(place, row)| (*place, column(row)));
        if let Some(path) = self.report.filter(|_| !rows.is_empty()) {
            report::write(&path, &Vec::from_iter(rows.into_iter().map(|(_, row)| row)))?;
        }
        Ok(conclusion.exit_code())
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

pub(crate) fn judge(target: &Arc<Target>, case: &Case) -> Verdict {
    if let Some((_, reason)) = target.limits.iter().find(|(name, _)| name == case.name) {
        return Verdict::Unsupported(reason.clone());
    }
    let running = async {
        let fixture = Fixture::new(target.clone()).await?;
        let limit = 5 * target.patience;
        let result = tokio::time::timeout(limit, (case.run)(fixture.clone())).await;
        let cleaned = fixture.clean_up().await;
        result.unwrap_or_else(|_| Err(anyhow::anyhow!("the case ran for {limit:?}"))).and(cleaned)
    };
    match block_on(running) {
        Ok(()) => Verdict::Pass,
        Err(error) if error.is::<Unsupported>() => Verdict::Unsupported(error.to_string()),
        Err(error) => Verdict::Fail(format!("{error:#}")),
    }
}

/// Lets cases run together only with their own kind.
#[derive(Default)]
struct Gate {
    running: Mutex<Vec<(Company, String)>>,
    changed: Condvar,
}

impl Gate {
    fn admit(&self, company: Company, target: &str, run: impl FnOnce() -> Verdict) -> Verdict {
        let entry = (company, target.to_owned());
        let clashes = |other: &(Company, String)| {
            other.0.max(Company::Patient) != company.max(Company::Patient)
                || (company == Company::OtherBrokers && *other == entry)
        };
        let must_wait = |running: &mut Vec<(Company, String)>| {
            let busy = running.iter().filter(|other| other.0 != Company::Patient).count();
            running.iter().any(clashes) || (company != Company::Patient && busy >= BUSY_CASES)
        };
        let running = self.running.lock().unwrap_or_else(PoisonError::into_inner);
        let waited = self.changed.wait_while(running, must_wait);
        waited.unwrap_or_else(PoisonError::into_inner).push(entry.clone());
        let verdict = std::panic::catch_unwind(std::panic::AssertUnwindSafe(run));
        let mut running = self.running.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(place) = running.iter().position(|other| *other == entry) {
            running.remove(place);
        }
        self.changed.notify_all();
        verdict.unwrap_or_else(|_| Verdict::Fail("the case panicked".to_owned()))
    }
}
