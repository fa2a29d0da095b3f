"""The `model-compiler` subcommand, which runs a normal compile from Glow's flags."""

from importlib.metadata import version

import typer

from glowbridge.cli import reports
from glowbridge.cli.terminal import print_line, progress_and_errors
from glowbridge.core.errors import GlowbridgeError, ModelError, UsageError

# These settings make Typer pass every argument through unparsed.
RAW_ARGUMENTS = {"ignore_unknown_options": True, "allow_extra_args": True, "help_option_names": []}


def model_compiler(context: typer.Context) -> None:
    """Stand in for Glow's model-compiler, on the built-in back end. -help lists the flags."""
    from glowbridge.cli.glow_compatible.arguments import parse_arguments, usage
    from glowbridge.cli.glow_compatible.request import make_request, with_glow_flag_hints
    from glowbridge.pipeline import compile_model

    print_line(
        f"glowbridge {version('glowbridge')} stands in for Glow's model-compiler: "
        "the built-in back end makes this bundle, not Glow."
    )
    with progress_and_errors(as_json=False):
        arguments = parse_arguments(context.args)
    if "help" in arguments:
        print_line(usage())
    if "help" in arguments or "version" in arguments:
        return
    with progress_and_errors(as_json=False) as progress:
        try:
            job = make_request(arguments)
            result = compile_model(job.model, None, job.output, job.options, job.build, progress)
        except GlowbridgeError as error:
            kind = UsageError if isinstance(error, UsageError) else ModelError
            raise kind(with_glow_flag_hints(str(error))) from error
    reports.print_compilation(result, job.output, as_json=False)
    if result.verification.status == "failed":
        raise typer.Exit(1)
