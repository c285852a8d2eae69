shared_module('failing', 'failing.c', name_prefix: '')
executable('driver', 'driver.c', include_directories: public, link_with: libpolyak)
