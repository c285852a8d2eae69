project(
  'polyak',
  'c',
  version: '0.1.0',
  meson_version: '>=0.61',
  default_options: ['c_std=c11', 'buildtype=debugoptimized', 'optimization=3', 'warning_level=2'],
)

if host_machine.system() != 'linux'
  error('Polyak needs Linux: it is built on memfd and descriptor passing.')
endif

cc = meson.get_compiler('c')
add_project_arguments(
  '-D_GNU_SOURCE',
  '-DPOLYAK_VERSION_TEXT="@0@"'.format(meson.project_version()),
  # The same bits everywhere: no fused multiply-add but the ones that we write.
  '-ffp-contract=off',
  '-fvisibility=hidden',
  cc.get_supported_arguments(
    '-Wconversion',
    '-Wformat=2',
    '-Wmissing-prototypes',
    '-Wshadow',
    '-Wstrict-prototypes',
    '-Wvla',
    '-Wno-missing-field-initializers',
    '-Wno-sign-conversion',
    '-Wno-format-truncation',
  ),
  language: 'c',
)

needed = {}
missing = []
foreach name : ['libuv', 'libzmq', 'libprotobuf-c', 'jansson', 'libxxhash', 'libmicrohttpd']
  needed += {name: dependency(name, required: false, include_type: 'system')}
  if not needed[name].found()
    missing += name
  endif
endforeach
protoc = find_program('protoc-c', 'protoc', required: false, native: true)
if not protoc.found()
  missing += 'protoc-c'
endif
if missing.length() > 0
  error(
    '\n'.join(
      'Missing: ' + ', '.join(missing) + '. Install what Polyak builds on with one of',
      '  sudo apt-get install pkg-config libuv1-dev libzmq3-dev libprotobuf-c-dev protobuf-c-compiler'
      + ' libjansson-dev libxxhash-dev libmicrohttpd-dev',
      '  sudo dnf install pkgconf libuv-devel zeromq-devel protobuf-c-devel protobuf-c-compiler'
      + ' jansson-devel xxhash-devel libmicrohttpd-devel',
    ),
  )
endif
threads = dependency('threads')
libm = cc.find_library('m')
root = include_directories('.')

# A wheel holds the Python package and the two programs; any other build installs to a prefix.
wheel = get_option('wheel')
if wheel
  python = import('python').find_installation()
  package_dir = python.get_install_dir(pure: false) / 'polyak'
endif

subdir('proto')
subdir('daemon')
subdir('client')
if not wheel
  subdir('tests')
endif
