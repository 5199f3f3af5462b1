name: truestep gate
description: Fails when a project's asv or pytest benchmarks have been shown to be slower. It needs Python 3.11 or later.

inputs:
  base:
    description: The revision to compare with. The checkout must have it.
    default: HEAD~1
  head:
    description: The revision to judge.
    default: HEAD
  threshold:
    description: The slowdown that fails, as PCT or PATTERN=PCT, one on each line.
    default: ""
  bench:
    description: Patterns for the cases to measure, one on each line.
    default: ""
  budget:
    description: Seconds for measuring.
    default: ""
  environment:
    description: As for --environment. `existing` is the job's own virtualenv, or else its Python.
    default: ""
  config:
    description: The path of asv's configuration, or of pytest's. With no asv.conf.json, pytest's benchmarks are run.
    default: ""
  fail-on-undecided:
    description: Whether a run that left some cases undecided fails too. One that decided none always does.
    default: "false"

outputs:
  status:
    description: 0 shown good, 1 shown bad, 2 could not run, 3 could not decide.
    value: ${{ steps.gate.outputs.status }}
  results:
    description: The folder with gate.json, gate.md and the results in asv's format.
    value: ${{ steps.gate.outputs.results }}

runs:
  using: composite
  steps:
    - shell: bash
      # The gate needs no torch, so it is installed without. The job's own Python may be too old for it.
      run: |
        for python in python python3 "${RUNNER_TOOL_CACHE-}"/Python/3.1[1-9].*/*/bin/python ""; do
          if [ -z "$python" ]; then
            echo "::error::The gate needs Python 3.11 or later. Run actions/setup-python first."
            exit 2
          fi
          if "$python" -I -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then break; fi
        done
        "$python" -I -m venv --clear --system-site-packages "$RUNNER_TEMP/truestep"
        "$RUNNER_TEMP/truestep/bin/pip" install --quiet --no-deps "$GITHUB_ACTION_PATH"
        "$RUNNER_TEMP/truestep/bin/pip" install --quiet --no-warn-conflicts 'asv>=0.6.6,<0.7' 'filelock>=3' \
          'jinja2>=3.1' 'json5>=0.9' 'packaging>=23' 'platformdirs>=4' 'psutil>=5.9' 'pyyaml>=6' \
          'rich>=13.8' 'scipy>=1.11' 'virtualenv>=20.26'
    - id: gate
      shell: bash
      # Inputs reach the shell as variables, so that none can become a command.
      env:
        GATE_BASE: ${{ inputs.base }}
        GATE_HEAD: ${{ inputs.head }}
        GATE_THRESHOLD: ${{ inputs.threshold }}
        GATE_BENCH: ${{ inputs.bench }}
        GATE_BUDGET: ${{ inputs.budget }}
        GATE_ENVIRONMENT: ${{ inputs.environment }}
        GATE_CONFIG: ${{ inputs.config }}
        GATE_STRICT: ${{ inputs.fail-on-undecided }}
      run: |
        job_python() {
          local on_path found
          on_path="$(command -v python || command -v python3)"
          for found in "${VIRTUAL_ENV-}" "${on_path%/bin/*}" "${UV_PROJECT_ENVIRONMENT-}" .venv \
            "$(poetry env info --path 2>/dev/null || true)"; do
            if [ -n "$found" ] && [ -f "$found/pyvenv.cfg" ]; then
              echo "$found/bin/python"
              return
            fi
          done
          echo "$on_path"
        }
        if [ "${GATE_ENVIRONMENT%%\[*}" = existing ]; then
          GATE_ENVIRONMENT="existing:$(job_python)${GATE_ENVIRONMENT#existing}"
        fi

        out="$(mktemp --directory "$RUNNER_TEMP/gate.XXXXXX")"
        arguments=("--out=$out")
        for option in threshold bench budget environment config; do
          variable="GATE_${option^^}"
          while IFS= read -r value; do
            [ -z "$value" ] || arguments+=("--$option=$value")
          done <<<"${!variable}"
        done

        # The gate quotes what the project prints, and the runner must not obey that.
        status=0
        resume="$(od -An -N16 -tx1 /dev/urandom | tr -d ' \n')"
        echo "::stop-commands::$resume"
        "$RUNNER_TEMP/truestep/bin/truestep" gate "${arguments[@]}" -- "$GATE_BASE" "$GATE_HEAD" 2>&1 || status=$?
        printf '\n::%s::\n' "$resume"
        printf 'status=%s\nresults=%s\n' "$status" "$out" >>"$GITHUB_OUTPUT"
        [ ! -f "$out/gate.md" ] || cat "$out/gate.md" >>"$GITHUB_STEP_SUMMARY"
        [ "$status" = 3 ] || exit "$status"

        "$RUNNER_TEMP/truestep/bin/python" -I - "$out/gate.json" "$GATE_STRICT" <<'END' || exit 3
        import json, sys

        with open(sys.argv[1], encoding="utf-8") as file:
            cases = json.load(file)["cases"]
        level, text = "error", "The gate could not decide every case."
        if any(case["verdict"] == "failed" and "head" in case["failed_on"] for case in cases):
            text = "A benchmark fails on the head."
        elif not any(case["verdict"] in ("pass", "faster") for case in cases):
            text = "The gate decided no case, so nothing is known of the head's speed."
        elif sys.argv[2].lower() != "true":
            level = "warning"
        print(f"::{level}::{text} See the job summary.")
        sys.exit(level == "error")
        END
