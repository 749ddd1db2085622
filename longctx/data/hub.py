"""A data set on the hub. Its splits and revision are noted at first use, so cached text needs no network."""

import functools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from huggingface_hub import HfApi

from longctx import files
from longctx.config.sections.data import DataSettings
from longctx.data.readers import Row, quiet_datasets, without_nulls
from longctx.errors import LongctxError, first_line

PG19 = "emozilla/pg19"


def _explained(name: str, error: Exception) -> LongctxError:
    if "script" in str(error).lower():
        advice = " Use --data pg19 for its parquet copy." if name.endswith("pg19") else " Use a parquet copy of it."
        return LongctxError(f"{name} is a script data set, which the datasets library no longer runs.{advice}")
    if name == PG19:
        return LongctxError(
            f"The text is PG19 from the hub ({PG19}), which is the default, and the hub did not serve it: "
            f"{first_line(error)} To use your own long texts, name a file or folder with --data."
        )
    return LongctxError(f"{name} is not a file or folder here, and the hub did not serve it: {first_line(error)}")


@dataclass(frozen=True)
class HubSet:
    name: str
    settings: DataSettings

    def _streams(self, revision: str | None) -> Any:
        options = {"name": self.settings.subset, "revision": revision}
        try:
            return quiet_datasets().load_dataset(self.name, streaming=True, **{k: v for k, v in options.items() if v})
        except Exception as error:  # the hub's client and each HTTP library raise their own
            raise _explained(self.name, error) from error

    @functools.cached_property
    def noted(self) -> dict[str, Any]:
        """Its `splits`, and the commit that they were read at."""
        key = files.digest([self.name, self.settings.subset, self.settings.revision])
        path = files.cache_folder("hub") / f"{key}.json"
        with suppress(LongctxError):
            return files.read_record(path)
        record: dict[str, Any] = {"splits": list(self._streams(self.settings.revision))}
        record["revision"] = self.settings.revision
        with suppress(Exception):  # a mirror may serve files and no metadata
            record["revision"] = HfApi().dataset_info(self.name, revision=self.settings.revision).sha
        files.write_record(path, record)
        return record

    def rows(self, split: str) -> Iterator[Row]:
        stream = self._streams(self.noted["revision"])[split]
        try:
            yield from ({key: without_nulls(value) for key, value in row.items()} for row in stream)
        except Exception as error:
            raise _explained(self.name, error) from error
