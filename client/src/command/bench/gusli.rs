//! `bench gusli`: its phases, and its output.

use clap::ValueEnum;

use super::gusli_arguments::{AccessPattern, GusliBenchArguments};
use super::gusli_worker::{GusliWorker, PhaseEnd};
use super::summary::Summary;

pub fn run_gusli(arguments: &GusliBenchArguments) -> anyhow::Result<()> {
    let mut workers = Vec::new();
    for thread in 0..arguments.threads {
        workers.push(GusliWorker::new(arguments, thread.into())?);
    }
    let mut run_phase = |pattern, end| Summary::of_threads(&mut workers, |worker| worker.run(pattern, end));

    if arguments.verify {
        run_phase(AccessPattern::Write, PhaseEnd::AfterEveryUnit)?;
    }
    let summary = run_phase(arguments.pattern, PhaseEnd::After(arguments.seconds))?;
    if arguments.verify {
        run_phase(AccessPattern::Read, PhaseEnd::AfterEveryUnit)?;
    }

    if arguments.json {
        println!("{}", summary.to_json());
    } else {
        let pattern = arguments.pattern.to_possible_value().expect("every pattern has a name");
        let remark = if arguments.verify { ", verified" } else { "" };
        summary.print(&format!("{}{remark}", pattern.get_name()));
    }
    Ok(())
}
