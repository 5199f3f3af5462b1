name: truestep gate
description: Fails when a project's asv benchmarks have been shown to be slower. Set up Python 3.11 or 3.12 first.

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
    description: An asv environment, such as existing.
    default: ""
  config:
    description: The path of asv.conf.json.
    default: ""
  fail-on-undecided:
    description: Whether a run that could not decide fails too.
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
      # The gate needs no torch, so it is installed without.
      run: |
        python -m venv --system-site-packages "$RUNNER_TEMP/truestep"
        "$RUNNER_TEMP/truestep/bin/pip" install --quiet --no-deps "$GITHUB_ACTION_PATH"
        "$RUNNER_TEMP/truestep/bin/pip" install --quiet 'asv>=0.6.6,<0.7' filelock jinja2 json5 psutil rich scipy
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
        out="$(mktemp --directory "$RUNNER_TEMP/gate.XXXXXX")"
        arguments=("--out=$out")
        for option in threshold bench budget environment config; do
          variable="GATE_${option^^}"
          while IFS= read -r value; do
            [ -z "$value" ] || arguments+=("--$option=$value")
          done <<<"${!variable}"
        done
        status=0
        "$RUNNER_TEMP/truestep/bin/truestep" gate "${arguments[@]}" -- "$GATE_BASE" "$GATE_HEAD" || status=$?
        printf 'status=%s\nresults=%s\n' "$status" "$out" >>"$GITHUB_OUTPUT"
        [ ! -f "$out/gate.md" ] || cat "$out/gate.md" >>"$GITHUB_STEP_SUMMARY"
        if [ "$status" = 3 ] && [ "$GATE_STRICT" != true ]; then
          echo "::warning::The gate could not decide every case. See the job summary."
          status=0
        fi
        exit "$status"
