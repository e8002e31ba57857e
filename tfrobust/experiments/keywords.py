"""Public functions whose keyword parameters are the fields of an options dataclass."""

import functools
import inspect
import textwrap
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from tfrobust.utils.errors import InputError, suggest_name
from tfrobust.utils.fields import get_option_specs

Parameters = ParamSpec("Parameters")
Options = TypeVar("Options")
Result = TypeVar("Result")

_CUSTOM = "custom_options"


def create_options(options_type: Any, *args: object, **keywords: object) -> Any:
    """Builds `options_type`. Unknown keywords go to its `custom_options`, or are refused."""
    known = inspect.signature(options_type).parameters
    unknown = {name: keywords.pop(name) for name in list(keywords) if name not in known}
    if unknown and _CUSTOM not in known:
        name = next(iter(unknown))
        raise InputError(f"There is no option {name!r}. {suggest_name(name, known)}")
    return options_type(*args, **keywords, **({_CUSTOM: unknown} if unknown else {}))


def replace_options(options: Options, **changes: object) -> Options:
    """Like `dataclasses.replace`, with unknown keywords merged into `custom_options`."""
    values = {**vars(options), **changes}
    return create_options(type(options), **values.pop(_CUSTOM, {}) | values)  # type: ignore[operator]


def accept_keywords(
    options_type: Callable[Parameters, Options],
) -> Callable[[Callable[[Options], Result]], Callable[Parameters, Result]]:
    """Gives a function of one options object the dataclass's signature and help texts."""

    def decorate(function: Callable[[Options], Result]) -> Callable[Parameters, Result]:
        @functools.wraps(function)
        def call_with_options(*args: Parameters.args, **keywords: Parameters.kwargs) -> Result:
            return function(create_options(options_type, *args, **keywords))

        specs = get_option_specs(options_type)  # type: ignore[arg-type]
        declared = inspect.signature(options_type).parameters
        parameters = [declared[name] for name in declared if name in specs]
        if _CUSTOM in declared:
            parameters.append(inspect.Parameter(_CUSTOM, inspect.Parameter.VAR_KEYWORD))
        lines = [
            textwrap.fill(f"    {name}: {spec.describe()}", 96, subsequent_indent=" " * 8)
            for name, spec in specs.items()
        ]
        vars(call_with_options)["__signature__"] = inspect.signature(function).replace(
            parameters=parameters
        )
        call_with_options.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Args:", *lines])
        return call_with_options

    return decorate
