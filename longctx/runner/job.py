"""Run stages in order, each from where it stopped: find what is to be done, check and plan it, then execute it."""

import functools
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

from longctx import files, stages
from longctx.config import recipes, tables
from longctx.config.stage import PRETRAIN, RECOVER, Stage, stages_of
from longctx.config.tables import Table
from longctx.data import survey
from longctx.data.corpus import Corpus
from longctx.data.splits import Splits
from longctx.errors import GateFailed, LongctxError
from longctx.evals.retrieval import fails_by_splicing
from longctx.phases.base import Base, check_extension
from longctx.phases.context import StageContext
from longctx.plan import budget, estimate
from longctx.plan.costs import Costs
from longctx.runner import changes, plans, proving, session, sources
from longctx.runner.request import Request
from longctx.runtime import console, devices, processes
from longctx.store.checkpoint import Checkpoint
from longctx.store.folder import CHECKPOINT, RUN, RunFolder
from longctx.store.lineage import Origin
from longctx.store.verdict import Verdict


def choose_stage(text: str, known: Sequence[Stage], flag: str) -> Stage:
    stage = Stage.typed(text, flag)
    if stage is None or stage not in known:
        raise LongctxError(f"{flag}: no stage {text!r}. The stages are {', '.join(map(str, known))}.")
    return stage


class Job:
    def __init__(self, folder: RunFolder, request: Request) -> None:
        self.folder, self.record, self.started = folder, folder.remembered(), time.monotonic()
        request = processes.on_main(lambda: sources.with_the_same_model(request, self.record, folder.path))
        if request.recipe.runtime.precision == "fastest":
            request = request.with_override({"runtime.precision": devices.chosen_precision(request.recipe.runtime)})
        self.request = request = request.as_begun(folder.origin(stage).settings for stage in folder.started())
        for stage in folder.started():
            changes.refuse_another_model(folder.origin(stage), stage, request.recipe, folder.path)
        session.prepare_process(request.recipe)
        for sentence in recipes.idle_keys(request.recipe, request.typed):
            console.say(sentence)
        self._open_base()
        self.stages = stages_of(request.recipe, self.base.window)
        self._listed = list(filter(None, map(Stage.named, self.record.get("stages", ()))))
        if self.record.get("planned") and "planned_for" not in self.record:
            self.record["planned_for"] = [self.record["budgeted"], max(stage.target for stage in self._listed)]
        self._upcoming: dict[str, Table] = self.record.setdefault("plans", {})
        """The plans of stages that will start afresh, by name."""
        self._replanned: dict[Stage, Table] = {}
        """New plans for stages that have begun."""

    def _open_base(self) -> None:
        recipe, first = self.request.recipe, self.folder.of(PRETRAIN) / CHECKPOINT
        if first.exists():
            self.base = Base.pretrained(recipe, Checkpoint.open(first))
        elif source := self.request.model_source():
            self.base = Base.adopt(recipe, source)
            self.record["model"] = processes.on_main(
                lambda: sources.model_fingerprint(source, self.record.get("model"))
            )
        else:
            self.base = Base.new(recipe)
        self._splits = functools.cache(lambda: Splits(recipe.data, self.base.tokenizer))

    def _stored_plan(self, stage: Stage) -> Table:
        plan = self.folder.origin(stage).plan if stage in self.folder.started() else None
        return plans.of_release_71a20cf(self.record, stage, self.base.window) if plan is None else plan

    def _context(self, stage: Stage, plan: Table | None = None) -> StageContext:
        return StageContext(stage, self.folder.of(stage), self.request.resolved({stage: plan or {}}), self._splits())

    def _texts(self, stage: Stage) -> list[Corpus]:
        return stages.code_of(stage).texts(self._context(stage))

    def _remember(self, current: Stage | None) -> None:
        self.record |= self.request.to_record() | {"current": current and current.name}
        self.record["stages"] = [stage.name for stage in self.stages]
        processes.on_main(lambda: files.write_record(self.folder.path / RUN, self.record))

    def rewind(self, name: str) -> None:
        processes.on_main(lambda: changes.rewind(self.folder, name))
        self._open_base()

    def _changed(self, abandoned: Sequence[Stage]) -> dict[Stage, Origin]:
        """The new origin of each started stage whose settings differ. Unfinished ones have their text checked too."""
        found = {}
        for stage in (each for each in self.folder.started() if each not in abandoned):
            stored, plan = self.folder.origin(stage), self._replanned.get(stage, self._stored_plan(stage))
            recipe, unfinished = (
                self.request.resolved({stage: plan}),
                self.folder.status_of(stage).state == "interrupted",
            )
            if unfinished or stage in self._replanned or stored.changes(stage.inputs(recipe)):
                texts = functools.partial(self._texts, stage)
                found[stage] = replace(changes.updated(stored, stage, recipe, texts, self.folder.of(stage)), plan=plan)
        return found

    def _check(self, pending: Sequence[Stage], window: int, trained: Sequence[Stage]) -> None:
        """Prepare the text and try every setting, so that bad input is refused before any training."""
        for stage in pending:
            if stage.target:
                check_extension(self.base.config, self.base.window, stage.target)
        if RECOVER in pending and window == self.base.original_window:
            raise LongctxError("There is nothing to recover yet. Extend first: longctx run-stage extend --target N")
        recipe, fixed = self.request.recipe, tables.flatten(self.request.overrides)
        processes.on_main(lambda: sources.refuse_foreign_files(self.folder, pending))
        if any(stage.settings(recipe).gate.questions.enabled for stage in self.stages):
            sources.refuse_training_on_questions(recipe, self.stages, self._splits())
        self.estimate = estimate.estimate(recipe, self.base.config, pending, window, fixed=fixed, trained=trained)
        estimate.refuse_hopeless(self.estimate)
        if not recipe.runtime.ignore_plan:
            # What a stage has already written needs no more room.
            held = sum(files.size(self.folder.of(stage)) for stage in pending if self.folder.of(stage).exists())
            needed = replace(self.estimate, disk_gib=self.estimate.disk_gib - held / devices.GIB)
            estimate.refuse_unfit(needed, self.folder.path)
        self.request = self.request.with_override(self.estimate.chosen)
        self.base, self.request = proving.prove(replace(self.base, recipe=self.request.recipe), self.request, pending)
        for stage in pending:
            stages.code_of(stage).check(self._context(stage), self.base, stage.target or window)
        if any(self._texts(stage) for stage in pending):
            self.record["text"] = survey.listing(self._splits())
            console.say("\n".join(survey.lines(self.record["text"])))

    def _to_plan(self, windows: dict[Stage, int], afresh: Sequence[Stage]) -> list[Stage]:
        """A stage that passed keeps its plan, unless the whole run has passed and is given another budget."""
        recipe, found = self.request.recipe, []
        before = tables.merge(self.record.get("table", {}), self.record.get("overrides", {})).get("minutes")
        again = recipe.minutes != before and not afresh and all(self.folder.status_of(each).usable for each in windows)
        for stage, window in windows.items():
            known = [*[self._upcoming.get(stage.name, {})] * (stage in afresh), self._stored_plan(stage)]
            suited = next((plan for plan in known if plans.suits(plan, window, recipe.minutes)), {})
            if stage in afresh:
                self._upcoming[stage.name] = suited
            is_open = stage in afresh or (stage != PRETRAIN and (again or not self.folder.status_of(stage).usable))
            if recipe.minutes and is_open and not suited and (stage == PRETRAIN or budget.distils(stage, recipe)):
                found.append(stage)
        return found if set(found) - {PRETRAIN} else []

    def _plan(self, windows: dict[Stage, int], afresh: Sequence[Stage]) -> None:
        pace = plans.timed(self.request, windows, self.base, self.started)
        schedule = plans.schedule(
            self.request, windows, Costs(pace, self.base.window, bool(self.base.tokenizer.chat_template))
        )
        for stage, plan in schedule.fill().items():
            if stage in afresh:
                self._upcoming[stage.name] = plan
            else:
                self._replanned[stage] = plan
        console.say("\n".join(schedule.describe()))

    def _execute(self, stage: Stage, is_last: bool) -> None:
        folder = self.folder
        status = processes.on_main(lambda: folder.status_of(stage))
        if status.finished:
            return
        above = processes.on_main(lambda: folder.parent_of(stage))
        parent = Checkpoint.open(above.checkpoint) if above and above.checkpoint else None
        if status.state == "outdated":
            console.say(f"{stage} was made from an earlier model, so it moves to superseded/ and is done again.")
            processes.on_main(lambda: folder.set_aside([folder.of(stage)]))
        self._remember(stage)
        if status.state in ("pending", "outdated"):
            plan, digest = self._upcoming.get(stage.name, {}), parent.digest if parent else None
            recipe = self.request.resolved({stage: plan})
            new = changes.new_origin(stage, recipe, above.stage if above else None, digest, self._texts(stage))
            processes.on_main(lambda: replace(new, plan=plan).write(folder.of(stage), stage))
        with (
            session.timed(self._context(stage, self._stored_plan(stage))) as timed,
            session.logged(timed, folder.origin(stage).tracker_id) as ctx,
            estimate.advising(self.estimate),
        ):
            verdict = stages.code_of(stage).run(ctx, self.base if parent is None else parent)
            if is_last and verdict.passed and ctx.recipe.logging.upload_checkpoint:
                ctx.metrics.upload(ctx.folder / CHECKPOINT, stage.name)

    def _conclude(self, stage: Stage, accept: bool) -> None:
        verdict, label = self.folder.status_of(stage).verdict, stage.label(self.request.recipe.model.pretrains)
        assert verdict is not None
        reasons = "; ".join(verdict.failures)
        if verdict.passed:
            console.say(f"{label} {verdict.outcome}: {verdict.summary()}.")
        elif verdict.deferred:
            again = self._setting(stage, "gate.deferred")
            console.say(f"{label}'s gate is deferred, so nothing is known of it. To run it: {again}=false")
        elif accept or verdict.accepted:
            processes.on_main(lambda: replace(verdict, accepted=True).write(self.folder.of(stage)))
            console.say(f"{label} failed its gate ({reasons}), and goes on because that was accepted.")
        else:
            sentences = [*verdict.notes, "Its checkpoint is kept.", *self._ways_on(stage, verdict)]
            raise GateFailed(f"{label} failed its gate: {reasons}. {' '.join(sentences)}")

    def _setting(self, stage: Stage, key: str) -> str:
        """The command that takes up a stage with one of its keys changed, up to the new value."""
        alone = sum(each.kind == stage.kind for each in self.folder.started()) == 1
        spellings, typed = stage.spellings(key), tables.flatten(self.request.overrides)
        where, spelling = files.shell_word(self.folder.path), spellings[-(alone and spellings[0] not in typed)]
        return f"longctx {self.folder.command_for(stage)} --run-dir {where} --set {spelling}"

    def _ways_on(self, stage: Stage, verdict: Verdict) -> Iterator[str]:
        """Commands for a failed stage."""
        steps, whole = (self._setting(stage, key) for key in ("train.steps", "gate.whole_trials"))
        if fails_by_splicing(verdict.trials, verdict.min_accuracy):
            yield f"Spliced trials can be stricter. To give each a prefill of its own: {whole}=true."
        if stage.trains(self.request.recipe):
            yield f"To train it for longer: {steps}=N."
        where = files.shell_word(self.folder.path)
        yield f"To go on anyway: longctx run --run-dir {where} --accept-failed-gate {stage}"

    def go(self, chosen: Sequence[Stage], accept: Sequence[str], budgeted: Sequence[Stage] = ()) -> None:
        """Do the `chosen` stages. A budget covers those, or the `budgeted` ones if a later call is to do the rest."""
        folder, recipe, started = self.folder, self.request.recipe, self.folder.started()
        known = sorted({*self.stages, *chosen, *started})
        accepted = {choose_stage(text, known, "--accept-failed-gate") for text in accept}
        for stage in sorted(accepted - set(chosen)):
            if folder.status_of(stage).verdict:
                self._conclude(stage, accept=True)
        recipes.refuse_stray_targets(self.request.typed, [stage.target for stage in known if stage.target])
        if recipe.minutes and ("minutes" in self.request.typed or not started):
            budget.refuse_unplannable(recipe, budgeted or chosen)
        abandoned = changes.abandoned(folder, self._listed, self.stages)
        usable = [stage for stage in started if stage not in abandoned and folder.status_of(stage).usable]
        window = max(self.base.window, *(stage.target for stage in [*chosen, *budgeted, *usable]))

        changed = self._changed(abandoned)
        # An earlier stage that a setting has outdated is redone first, or these would build on a stale model.
        chosen = sorted(
            {*chosen, *(s for s in usable if s < chosen[-1] and changes.outdated_phase(folder, s, changed))}
        )
        pending = changes.pending(folder, sorted({*chosen, *budgeted}), changed, abandoned)
        afresh, windows = (
            [s for s in pending if pending[s]],
            plans.windows_of(sorted({*chosen, *budgeted}), self.base.window, window),
        )
        unplanned = self._to_plan(windows, afresh)
        if to_check := sorted({*(stage for stage in pending if stage in chosen), *unplanned}):
            console.say(f"Recipe: {self.request.name}")
            kept = [s for s in to_check if s not in (*afresh, *unplanned) and changes.keeps_weights(folder, s, changed)]
            self._check(to_check, window, kept)
            console.say(self.estimate.describe(time=not recipe.minutes))
        if unplanned:
            self._plan({stage: windows[stage] for stage in unplanned}, afresh)
        changed = self._changed(abandoned)  # the check may have fitted the settings to the model and the device

        processes.on_main(lambda: changes.apply(folder, changed, abandoned, chosen))
        self._remember(None)
        if self.base.adopted and PRETRAIN in changed:  # its checkpoint may just have been set aside
            self._open_base()
        for stage in chosen:
            self._execute(stage, stage == chosen[-1])
            self._conclude(stage, stage in accepted)
