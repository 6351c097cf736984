name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include:
          - {python: "3.11", kubernetes: "1.34", target: test}
          - {python: "3.13", kubernetes: "1.34", target: test}
          - {python: "3.13", kubernetes: "1.33", target: test-e2e}
          - {python: "3.11", kubernetes: "1.30", target: test-e2e}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
          cache-dependency-path: constraints.txt
      - uses: actions/cache@v4
        with:
          path: ~/.cache/trimtab-tests
          key: programs-${{ matrix.kubernetes }}-${{ hashFiles('tests/harness/programs.py') }}
      - run: .ci/run ${{ matrix.target }}
        env:
          TRIMTAB_TEST_KUBERNETES: ${{ matrix.kubernetes }}

  node:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
          cache: pip
          cache-dependency-path: constraints.txt
      - name: Install QEMU, debootstrap and buildah
        run: |
          sudo apt-get update -qq
          sudo apt-get install -qq --no-install-recommends qemu-system-x86 debootstrap debian-archive-keyring buildah
      - run: make .venv/dev-installed
      # The cache action cannot restore files that root owns, so each run builds the guest.
      - run: sudo env CI=true PATH="$PATH" make test-node

  image:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - run: docker build --file deploy/Dockerfile --tag trimtab:ci .
      - name: Replay the example recording on the Compose stack
        run: |
          docker compose up --build --wait
          curl --fail --silent --output /dev/null http://127.0.0.1:8080/
          docker compose down --volumes
      - uses: helm/kind-action@v1
        with:
          cluster_name: trimtab
      - name: Install the chart on kind
        run: |
          kind load docker-image trimtab:ci --name trimtab
          kubectl create namespace trimtab
          kubectl label namespace trimtab pod-security.kubernetes.io/enforce=restricted
          helm install trimtab deploy/helm/trimtab --namespace trimtab --set image.tag=ci --wait
      - name: Check that the webhook rejects an invalid VPA object
        run: |
          cat > invalid-vpa.yaml <<'EOF'
          apiVersion: autoscaling.k8s.io/v1
          kind: VerticalPodAutoscaler
          metadata: {name: web}
          spec:
            targetRef: {apiVersion: apps/v1, kind: Deployment, name: web}
            resourcePolicy:
              containerPolicies: [{containerName: app, minAllowed: {cpu: "2"}, maxAllowed: {cpu: "1"}}]
          EOF
          timeout 60 sh -c 'until kubectl apply --dry-run=server --filename invalid-vpa.yaml 2>&1 | grep trimtab.io; do sleep 2; done'
      - name: Upgrade and uninstall
        run: |
          helm upgrade trimtab deploy/helm/trimtab --namespace trimtab --reuse-values --set rebalance=true --wait
          helm uninstall trimtab --namespace trimtab --wait
          test -z "$(kubectl get mutatingwebhookconfigurations --selector app.kubernetes.io/name=trimtab --output name)"
      - if: failure()
        run: |
          docker compose logs --tail 50
          kubectl --namespace trimtab logs --selector app.kubernetes.io/name=trimtab --tail 100
